"""The main loop over a quantized matrix.

The weights are the dot's left operand, which every GPU takes from registers. So only packed bytes pass through shared
memory, and few rows cost a narrow MMA, not a mostly empty one.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.moe.backends.triton.gemm import accumulate, new_total
from sparsemesh.moe.backends.triton.operands import load_rows
from sparsemesh.moe.quantized.formats import E8M0, NF4
from sparsemesh.moe.weights import ExpertMatrix

_NF4 = tl.constexpr(NF4.codebook)


class Packed(NamedTuple):
    """Quantized `[E, N, K]` matrices as a kernel gets them. Strides are those of experts, rows and columns."""

    data: Tensor
    """As bytes."""
    scales: Tensor
    data_strides: tl.constexpr
    scale_strides: tl.constexpr
    format: tl.constexpr
    block: tl.constexpr
    shape: tl.constexpr
    """N and K."""


def packed_parts(matrix: ExpertMatrix[Any], columns: int) -> list[Packed]:
    """A quantized matrix of so many columns, or both of a pair."""
    found, shape, parts = matrix.format, (matrix.values.shape[1], columns), []
    assert found is not None
    for codes, scales in matrix.scaled_parts:
        assert scales is not None
        data = codes.view(torch.uint8)
        facts = data.stride(), scales.stride(), found.name, found.find_block(*shape, scales.shape[1:]), shape
        parts.append(
            Packed(data, scales.view(torch.uint8) if scales.dtype in E8M0 else scales, *map(tl.constexpr, facts))
        )
    return parts


@triton.jit
def _from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _look_up(codes, TABLE: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """A tree of selects. A load from a table would take the tile out of the dot's layout."""
    if COUNT == 1:
        value = tl.full(codes.shape, TABLE[FIRST], tl.float32)
    else:
        low, high = _look_up(codes, TABLE, FIRST, COUNT // 2), _look_up(codes, TABLE, FIRST + COUNT // 2, COUNT // 2)
        value = tl.where((codes & (COUNT // 2)) != 0, high, low)
    return value


@triton.jit
def _code_values(codes, FORMAT: tl.constexpr):
    """Float32, from int32 codes. A small float's bits, moved to a float32's places, lack only its exponent's bias."""
    if FORMAT == "fp8":
        values = _from_bits((codes << 24 >> 4) & -0x78100000) * 2.0**120
        values = tl.where((codes & 127) == 127, float("nan"), values)
    elif FORMAT == "mxfp4":
        values = _from_bits((codes << 28 >> 6) & -0x7E400000) * 2.0**126
    elif FORMAT == "int4":
        values = _from_bits(codes & 15 | 0x4B000000) - (2.0**23 + 8)
    else:
        values = _look_up(codes, _NF4, 0, 16)
    return values


@triton.jit
def _load(base, STRIDES: tl.constexpr, expert, rows, live, first, COUNT: tl.constexpr, END: tl.constexpr):
    """COUNT elements of each live row, from a multiple of that on, and zeros from END on."""
    columns = tl.multiple_of(first, COUNT) + tl.arange(0, COUNT)
    starts = base + expert.to(tl.int64) * STRIDES[0] + rows.to(tl.int64) * STRIDES[1]
    mask = live[:, None] if END % COUNT == 0 else live[:, None] & (columns < END)[None, :]
    return tl.load(starts[:, None] + columns.to(tl.int64)[None, :] * STRIDES[2], mask=mask, other=0)


@triton.jit
def _load_packed(matrix, expert, rows, live, column, COLUMNS: tl.constexpr):
    """The bytes and the scales of COLUMNS columns of some rows, from a multiple of that on."""
    EACH: tl.constexpr = 1 if matrix.format == "fp8" else 2
    K: tl.constexpr = matrix.shape[1]
    WIDTH: tl.constexpr = matrix.block[1]
    data = _load(
        matrix.data, matrix.data_strides, expert, rows, live, column // EACH, COLUMNS // EACH, (K + EACH - 1) // EACH
    )
    scales = _load(
        matrix.scales, matrix.scale_strides, expert, rows // matrix.block[0], live, column // WIDTH,
        (COLUMNS + WIDTH - 1) // WIDTH, (K + WIDTH - 1) // WIDTH,
    )  # fmt: skip
    return data, scales


@triton.jit
def _decode(data, scales, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """The same bits as `formats.decode`."""
    codes = data.to(tl.int32)
    if FORMAT == "fp8":
        values = _code_values(codes, FORMAT)
    else:
        low, high = _code_values(codes, FORMAT), _code_values(codes >> 4, FORMAT)
        values = tl.interleave(high, low) if FORMAT == "nf4" else tl.interleave(low, high)
    if scales.dtype == tl.uint8:
        exponents = scales.to(tl.int32)
        factors = _from_bits(exponents << 23 | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0))
    else:
        factors = scales.to(tl.float32)
    blocks = values.reshape(values.shape[0], factors.shape[1], values.shape[1] // factors.shape[1])
    return (blocks * factors[:, :, None]).reshape(values.shape).to(DTYPE)


@triton.jit
def multiply_by_rows(tokens, span, matrix, expert, rows, live, TILE: tl.constexpr):
    """Forward's product of a span of `tokens` with those of an expert's `rows` that are `live`."""
    total = new_total(rows.shape[0], TILE.block_m)
    for k in range(0, matrix.shape[1], TILE.block_k):
        values = load_rows(tokens, span, k, matrix.shape[1], TILE.block_k)
        data, scales = _load_packed(matrix, expert, rows, live, k, TILE.block_k)
        total = accumulate(total, _decode(data, scales, matrix.format, values.dtype), values.T)
    return total.T


@triton.jit
def multiply_by_columns(total, grads, span, matrix, expert, column, TILE: tl.constexpr):
    """Add backward's product of a span of `grads` with an expert's columns from `column` on."""
    for k in range(0, matrix.shape[0], TILE.block_k):
        values, rows = load_rows(grads, span, k, matrix.shape[0], TILE.block_k), k + tl.arange(0, TILE.block_k)
        data, scales = _load_packed(matrix, expert, rows, rows < matrix.shape[0], column, TILE.block_n)
        total = accumulate(total, values, _decode(data, scales, matrix.format, values.dtype))
    return total
