"""The main loop over a quantized matrix.

In forward the weights are the dot's left operand, which an MMA can take from registers, and few rows cost a narrow MMA
instead of a mostly empty one.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU, INTERPRETER
from sparsemesh.core.fp8_operands import has_fp8_mma
from sparsemesh.moe.backends.triton.decoding import decode
from sparsemesh.moe.backends.triton.gemm import accumulate, new_total, settled
from sparsemesh.moe.backends.triton.operands import load_rows
from sparsemesh.moe.quantized.formats import E8M0
from sparsemesh.moe.weights import ExpertMatrix


class Packed(NamedTuple):
    """Quantized `[E, N, K]` matrices as a kernel gets them. Strides are those of experts, rows and columns."""

    data: Tensor
    """As bytes, or as e4m3 for an MMA that takes it as it lies."""
    scales: Tensor
    data_strides: tl.constexpr
    scale_strides: tl.constexpr
    format: tl.constexpr
    block: tl.constexpr
    shape: tl.constexpr
    """N and K."""
    is_on_hopper: tl.constexpr
    has_fp8_mma: tl.constexpr


def packed_parts(matrix: ExpertMatrix[Any], columns: int, gpu: GPU, fp8: bool) -> list[Packed]:
    """A quantized matrix of so many columns, or both of a pair. `fp8` is whether they meet FP8 activations."""
    found, shape, parts = matrix.format, (matrix.values.shape[1], columns), []
    is_on_hopper, in_fp8 = gpu.arch == 90 and gpu != INTERPRETER, fp8 and has_fp8_mma(gpu)
    assert found is not None
    for codes, scales in matrix.scaled_parts:
        assert scales is not None
        data = codes if in_fp8 and found.bits == 8 else codes.view(torch.uint8)
        facts = data.stride(), scales.stride(), found.name, found.find_block(*shape, scales.shape[1:]), shape
        parts.append(
            Packed(
                data,
                scales.view(torch.uint8) if scales.dtype in E8M0 else scales,
                *map(tl.constexpr, (*facts, is_on_hopper, in_fp8)),
            )
        )
    return parts


@triton.jit
def _load(base, STRIDES: tl.constexpr, expert, rows, live, first, COUNT: tl.constexpr, END: tl.constexpr):
    """COUNT elements of each live row, from a multiple of that on, and zeros from END on."""
    columns = tl.multiple_of(first + tl.arange(0, COUNT), COUNT)
    starts = base + expert.to(tl.int64) * STRIDES[0] + rows.to(tl.int64) * STRIDES[1]
    mask = live[:, None] if END % COUNT == 0 else live[:, None] & (columns < END)[None, :]
    return tl.load(starts[:, None] + columns.to(tl.int64)[None, :] * STRIDES[2], mask=mask, other=0.0)


@triton.jit
def load_codes(matrix, expert, rows, live, column, COLUMNS: tl.constexpr):
    """The bytes of COLUMNS columns of some rows, from a multiple of that on."""
    EACH: tl.constexpr = 1 if matrix.format == "fp8" else 2
    END: tl.constexpr = (matrix.shape[1] + EACH - 1) // EACH
    return _load(matrix.data, matrix.data_strides, expert, rows, live, column // EACH, COLUMNS // EACH, END)


@triton.jit
def load_scales(matrix, expert, rows, live, column, COLUMNS: tl.constexpr):
    """Likewise. The loops load them a step ahead, since Triton pipelines no load of so few, unaligned bytes."""
    WIDTH: tl.constexpr = matrix.block[1]
    END: tl.constexpr = (matrix.shape[1] + WIDTH - 1) // WIDTH
    blocks = rows // matrix.block[0]
    return _load(
        matrix.scales, matrix.scale_strides, expert, blocks, live, column // WIDTH, (COLUMNS + WIDTH - 1) // WIDTH, END
    )


@triton.jit
def multiply_by_rows(tokens, span, matrix, expert, rows, live, TILE: tl.constexpr):
    """Forward's product of a span of `tokens` with those of an expert's `rows` that are `live`."""
    K: tl.constexpr = matrix.shape[1]
    total, ahead = new_total(rows.shape[0], TILE.block_m), load_scales(matrix, expert, rows, live, 0, TILE.block_k)
    for k in range(0, K, TILE.block_k):
        scales, after = ahead, k + TILE.block_k
        ahead = load_scales(matrix, expert, rows, live & (after < K), after, TILE.block_k)
        values, codes = (
            load_rows(tokens, span, k, K, TILE.block_k),
            load_codes(matrix, expert, rows, live, k, TILE.block_k),
        )
        total = accumulate(total, decode(codes, scales, matrix.format, values.dtype), values.T)
        if matrix.is_on_hopper:
            total = settled(total)
    return total.T


@triton.jit
def multiply_by_columns(total, grads, span, matrix, expert, column, TILE: tl.constexpr):
    """Add backward's product of a span of `grads` with an expert's columns from `column` on."""
    N: tl.constexpr = matrix.shape[0]
    first = tl.arange(0, TILE.block_k)
    ahead = load_scales(matrix, expert, first, first < N, column, TILE.block_n)
    for k in range(0, N, TILE.block_k):
        scales, rows = ahead, k + first
        ahead = load_scales(matrix, expert, rows + TILE.block_k, rows + TILE.block_k < N, column, TILE.block_n)
        values = load_rows(grads, span, k, N, TILE.block_k)
        codes = load_codes(matrix, expert, rows, rows < N, column, TILE.block_n)
        total = accumulate(total, values, decode(codes, scales, matrix.format, values.dtype))
    return total
