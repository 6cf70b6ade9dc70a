"""The rows on their way out and back. A program takes BLOCK columns of one token."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.triton.packing import encode_token, store_token
from sparsemesh.moe.backends.triton.permute import next_power_of_2, sum_rows, token_grid
from sparsemesh.moe.quantized import activations


@with_fma
@triton.jit(do_not_specialize=["staying", "count"])
def _dispatch_kernel(
    values, places, inbound, outbound, zeros, staying, count, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    PACKS: tl.constexpr = inbound.dtype.element_ty == tl.uint8
    if PACKS:
        left = tl.program_id(1) * BLOCK
        codes, scales = encode_token(values + token * WIDTH, left, WIDTH, BLOCK)
    else:
        row = tl.load(values + token * WIDTH + columns, mask=columns < WIDTH).to(inbound.dtype.element_ty)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        place = tl.load(places + token * TOP_K + choice).to(tl.int64)
        if PACKS:
            store_token(inbound, place, (place >= 0) & (place < staying), left, WIDTH, codes, scales)
            store_token(outbound, place, place >= staying, left, WIDTH, codes, scales)
        else:
            tl.store(inbound + place * WIDTH + columns, row, mask=(place >= 0) & (place < staying) & (columns < WIDTH))
            tl.store(outbound + place * WIDTH + columns, row, mask=(place >= staying) & (columns < WIDTH))
    if tl.program_id(0) + tl.program_id(1) == 0:
        for first in range(0, count, 128):
            tl.store(zeros + first + tl.arange(0, 128), 0, mask=first + tl.arange(0, 128) < count)


def dispatch(values: Tensor, places: Tensor, inbound: Tensor, outbound: Tensor, staying: int, zeros: Tensor) -> None:
    """As `dispatch_rows`."""
    count, width = values.shape
    grid, block = token_grid(count, max(width, activations.BLOCK) if activations.is_packed(inbound) else width)
    tensors, constants = (values, places, inbound, outbound, zeros), (width, places.shape[1], block)
    _dispatch_kernel.launch(grid, tensors, (staying, zeros.numel()), constants)


@triton.jit
def _tail(rows, row, STRIDE: tl.constexpr, TOP_K: tl.constexpr):
    """The TOP_K float32 values that end a row."""
    return (rows + (row + 1) * STRIDE).to(tl.pointer_type(tl.float32), bitcast=True) - TOP_K


@with_fma
@triton.jit(do_not_specialize=["first"])
def _return_kernel(
    row_of_slot, rows, weights, by_row, out, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if rows is not None:
        total = sum_rows(rows, row_of_slot, weights, first + number, columns, WIDTH, WIDTH, TOP_K)
        tl.store(out + number * STRIDE + columns, total, mask=columns < WIDTH)
    if by_row is not None:
        choices = tl.arange(0, CHOICES)
        exists = (choices < TOP_K) & (tl.program_id(1) == 0)
        row = tl.load(row_of_slot + (first + number) * TOP_K + choices, mask=exists, other=-1)
        values = tl.load(by_row + row, mask=row >= 0, other=0.0)
        tl.store(_tail(out, number, STRIDE, TOP_K) + choices, values, mask=exists)


def send_back(
    row_of_slot: Tensor, first: int, end: int, rows: Tensor | None, weights: Tensor | None, by_row: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    """As `return_rows`."""
    width, top_k = 1 if rows is None else rows.shape[1], row_of_slot.shape[1]
    grid, block = token_grid(end - first, width)
    constants = width, out.shape[1], top_k, next_power_of_2(top_k), block
    _return_kernel.launch(grid, (row_of_slot, rows, weights, by_row, out), (first,), constants)


@with_fma
@triton.jit(do_not_specialize=["first"])
def _collect_kernel(
    places, returned, out, by_slot, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = first + tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if out is not None:
        total = sum_rows(returned, places, None, token, columns, WIDTH, STRIDE, TOP_K)
        tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)
    if by_slot is not None:  # Of a slot's terms, all but that of its expert's rank are zero.
        choices = tl.arange(0, CHOICES)
        exists = (choices < TOP_K) & (tl.program_id(1) == 0)
        terms = tl.zeros((CHOICES,), tl.float32)
        for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
            row = tl.load(places + token * TOP_K + choice).to(tl.int64)
            terms += tl.load(_tail(returned, row, STRIDE, TOP_K) + choices, mask=exists & (row >= 0), other=0.0)
        tl.store(by_slot + token * TOP_K + choices, terms, mask=exists)


def collect(places: Tensor, first: int, end: int, returned: Tensor, out: Tensor | None, by_slot: Tensor | None) -> None:
    """As `collect_rows`."""
    width, top_k = 1 if out is None else out.shape[1], places.shape[1]
    grid, block = token_grid(end - first, width)
    constants = width, returned.shape[1], top_k, next_power_of_2(top_k), block
    _collect_kernel.launch(grid, (places, returned, out, by_slot), (first,), constants)
