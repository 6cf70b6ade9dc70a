"""Moving rows between token order and expert order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.problem import Routing


@with_fma
@triton.jit
def _spread_kernel(
    tokens, stride, row_of_slot, weights, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """One program reads BLOCK columns of a token once, and writes them to each of its rows."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(tokens + token * stride + columns, mask=columns < WIDTH)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(row_of_slot + token * TOP_K + choice).to(tl.int64)
        copy = values
        if weights is not None:
            copy = values.to(tl.float32) * tl.load(weights + token * TOP_K + choice).to(tl.float32)
        tl.store(out + row * WIDTH + columns, copy, mask=(row >= 0) & (columns < WIDTH))


@triton.jit
def sum_rows(
    rows, row_of_slot, weights, token, columns, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TOP_K: tl.constexpr
):
    """Some columns of the sum of a token's rows, in float32, always in the order of its choices."""
    total = tl.zeros(columns.shape, tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        slot = token * TOP_K + choice
        row = tl.load(row_of_slot + slot).to(tl.int64)
        values = tl.load(rows + row * STRIDE + columns, mask=(row >= 0) & (columns < WIDTH), other=0.0).to(tl.float32)
        if weights is None:
            total += values
        else:
            # The weight of "no expert" may be anything, NaN included.
            total = tl.fma(values, tl.where(row >= 0, tl.load(weights + slot).to(tl.float32), 0.0), total)
    return total


@with_fma
@triton.jit
def _combine_kernel(rows, row_of_slot, weights, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """One program sums BLOCK columns of a token's rows."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = sum_rows(rows, row_of_slot, weights, token, columns, WIDTH, WIDTH, TOP_K)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)


def next_power_of_2(size: int) -> int:
    """Triton's own takes the host microseconds."""
    return 1 << (size - 1).bit_length()


def token_grid(tokens: int, width: int) -> tuple[tuple[int, int], int]:
    """A program for each block of each token's columns, and the width of a block."""
    block = min(1024, next_power_of_2(width))
    return (tokens, -(-width // block)), block


def spread(tokens: Tensor, routing: Routing, weights: Tensor | None = None) -> Tensor:
    """Copy `tokens [T, C]`, whose rows are contiguous, into expert order: `[R, C]`, times `weights [T, K]` if given."""
    width, top_k = tokens.shape[1], routing.row_of_slot.shape[1]
    out = torch.empty((len(routing.slot_of_row), width), dtype=tokens.dtype, device=tokens.device)
    grid, block = token_grid(*tokens.shape)
    _spread_kernel[grid](tokens, tokens.stride(0), routing.row_of_slot, weights, out, width, top_k, block)
    return out


def combine(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """Fill contiguous `out [T, C]` with the sum of each token's `rows [T*K, C]`, times `weights [T, K]` if given."""
    grid, block = token_grid(*out.shape)
    _combine_kernel.launch(grid, (rows, row_of_slot, weights, out), (), (out.shape[1], row_of_slot.shape[1], block))
