"""LoRA's thin grouped GEMMs, which memory bounds, and its term in the sums of the wide ones.

"Shrink" and "expand" are Punica's words (Chen et al., 2023) for the two halves of an adapter.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.factors import copy_factor, packed
from sparsemesh.moe.backends.triton.gemm import Schedule, accumulate, new_total, read_block
from sparsemesh.moe.backends.triton.operands import (
    MatrixPointers,
    find_rows,
    load_matrix,
    load_rows,
    row_pointers,
    store_block,
    store_matrix,
)
from sparsemesh.moe.problem import Gathered, Routing

SHRINK_ROWS = 64


def _dtype_of(rows: Rows) -> torch.dtype:
    return (rows.tokens if isinstance(rows, Gathered) else rows).dtype


def _rank_block(rank: int) -> int:
    return 16 if rank <= 16 else 32 if rank <= 32 else 64


@triton.jit
def _to_tf32(values):
    """Round to nearest, where the tensor cores would cut off."""
    if values.dtype != tl.float32:
        rounded = values.to(tl.float32)
    else:
        bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounded = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return rounded


@triton.jit
def _accumulate(total, left, right, TF32: tl.constexpr):
    """TF32 serves float16's backward: it has as many digits, and float32's range."""
    if TF32:
        total = tl.dot(_to_tf32(left), _to_tf32(right), total, input_precision="tf32")
    else:
        total = accumulate(total, left, right)
    return total


class Expansion(NamedTuple):
    """The operands of `expand`."""

    low: Tensor
    stride: int
    factor: Tensor
    """Contiguous `[E, width, rank]`."""
    width: tl.constexpr
    rank: tl.constexpr
    tf32: tl.constexpr


def expansion(low: Tensor | None, factor: Tensor | None, dtype: torch.dtype) -> Expansion | None:
    """For `low @ factor` in a GEMM of `dtype`, where `factor` is `[E, r, N]`."""
    if low is None or factor is None:
        return None
    sizes = map(tl.constexpr, (factor.shape[2], low.shape[1], low.dtype != dtype))
    return Expansion(low, low.stride(0), packed(factor, low, rank_innermost=True), *sizes)


@triton.jit
def expand(total, lora, expert, start, end, columns, live):
    """Add LoRA's term to a tile of the rows from `start` on, and of those `columns` that are `live`."""
    if lora is not None:
        STEP: tl.constexpr = 16 if lora.rank % 32 or lora.low.dtype.element_ty == tl.float32 else 32
        rows, ranks = start + tl.arange(0, total.shape[0]), tl.arange(0, STEP)
        low = lora.low + rows.to(tl.int64)[:, None] * lora.stride + ranks[None, :]
        factor = lora.factor + (expert.to(tl.int64) * lora.width + columns)[None, :] * lora.rank + ranks[:, None]
        for first in tl.range(0, lora.rank, STEP, num_stages=1):
            left = tl.load(low + first, mask=(rows < end)[:, None], other=0.0)
            total = _accumulate(total, left, tl.load(factor + first, mask=live[None, :], other=0.0), lora.tf32)
    return total


@with_fma
@triton.jit
def _shrink_kernel(
    table, rows, factor, low, scale, K: tl.constexpr, RANK: tl.constexpr, TF32: tl.constexpr,
    ROWS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program takes a block of an expert's rows, and RANKS columns of the result."""
    PARTS: tl.constexpr = (RANK + RANKS - 1) // RANKS
    if tl.program_id(0) // PARTS >= tl.load(table):
        return
    expert, start, end = read_block(table, tl.program_id(0) // PARTS)
    left, span, total = tl.program_id(0) % PARTS * RANKS, find_rows(rows, start, end, ROWS), new_total(ROWS, RANKS)
    for k in range(0, K, STEP):
        matrix = load_matrix(factor, expert, (k, left), (K, RANK), STEP, RANKS, True)
        total = _accumulate(total, load_rows(rows, span, k, K, STEP), matrix, TF32)
    store_block(low, start, end, left, RANK, total * scale)


def shrink(rows: Rows, factor: Tensor, scale: float, low: Tensor, schedule: Schedule) -> None:
    """`Backend`'s step. The schedule has blocks of `SHRINK_ROWS`."""
    factor, rank = packed(factor, low, rank_innermost=False), low.shape[1]
    ranks = _rank_block(rank)
    _shrink_kernel[(schedule.most_blocks * -(-rank // ranks),)](
        schedule.table, row_pointers(rows), MatrixPointers(factor, *factor.stride()), row_pointers(low), scale,
        factor.shape[2], rank, low.dtype != _dtype_of(rows), SHRINK_ROWS, ranks, 128 if low.element_size() == 2 else 32,
        num_warps=4, num_stages=3,
    )  # fmt: skip


@with_fma
@triton.jit
def _factor_gradient_kernel(
    offsets, low, rows, weights, slot_of_row, out, WIDTH: tl.constexpr, RANK: tl.constexpr, TF32: tl.constexpr,
    COLUMNS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program sums a COLUMNS x RANKS tile of `rows.T @ low` over all of an expert's rows.

    Programs that run together take the same columns of different experts, so they find gathered tokens in L2.
    """
    PADDED: tl.constexpr = (RANK + 15) // 16 * 16
    PARTS: tl.constexpr = (RANK + RANKS - 1) // RANKS
    expert, left, column = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * RANKS, tl.program_id(1) * COLUMNS
    end, total = tl.load(offsets + expert + 1), new_total(COLUMNS, RANKS)
    for start in range(tl.load(offsets + expert), end, STEP):
        wide = load_rows(rows, find_rows(rows, start, end, STEP), column, WIDTH, COLUMNS)
        thin = load_rows(low, find_rows(low, start, end, STEP), left, PADDED, RANKS)
        if weights is not None:
            own = start + tl.arange(0, STEP)
            weight = tl.load(weights + tl.load(slot_of_row + own, mask=own < end, other=0), mask=own < end, other=0.0)
            thin = (thin.to(tl.float32) * weight.to(tl.float32)[:, None]).to(tl.float32 if TF32 else thin.dtype)
        total = _accumulate(total, wide.T, thin, TF32)
    store_matrix(out, expert, (column, left), (WIDTH, RANK), total)


def factor_gradient(low: Tensor, rows: Rows, weights: Tensor | None, routing: Routing, out: Tensor) -> None:
    """`Backend`'s step."""
    (experts, rank, width), dtype = out.shape, _dtype_of(rows)
    # With the experts innermost, as in PEFT's B, each value would go to a sector of its own.
    sums = out if 1 in out.stride()[1:] else out.new_empty(experts, rank, width)
    ranks, columns, is_narrow = _rank_block(rank), 128, dtype == torch.bfloat16
    _factor_gradient_kernel[experts * -(-rank // ranks), -(-width // columns)](
        routing.offsets, row_pointers(low), row_pointers(rows), weights, routing.slot_of_row,
        MatrixPointers(sums, *sums.mT.stride()), width, rank, dtype == torch.float16, columns, ranks,
        64 if is_narrow else 16, num_warps=4, num_stages=3,
    )  # fmt: skip
    if sums is not out:
        copy_factor(sums, out)
