"""The main loops for FP8 activations.

A step multiplies codes that share their scales on both sides, starting from zero. Its sum then joins the total in
float32, times the two scales: Hopper's FP8 sums keep too few bits to run on. The weights are the dot's left operand.
Where the tensor cores take no FP8, the same codes become float16, which holds them exactly.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from sparsemesh.core.devices import GPU
from sparsemesh.core.fp8_operands import e4m3_operand, has_fp8_mma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.decoding import from_bits, in_blocks, scale_values
from sparsemesh.moe.backends.triton.gemm import new_total
from sparsemesh.moe.backends.triton.operands import RowPointers, find_rows, load_rows, row_operand, row_pointers
from sparsemesh.moe.backends.triton.packing import ALIGNMENT, BLOCK, first_scales
from sparsemesh.moe.backends.triton.quantized import load_codes, load_scales
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.problem import Gathered
from sparsemesh.moe.quantized import activations
from sparsemesh.moe.quantized.formats import FP8
from sparsemesh.moe.weights import ExpertMatrix

_HEADROOM = tl.constexpr(13)
"""MXFP4's largest code is 6, and e5m2 holds 6 * 2**13."""


def with_step(tile: Tile, matrix: ExpertMatrix[Any], columns: int) -> Tile:
    """With the longest step over which neither side changes its scale, for a matrix of so many columns."""
    scales: Any = matrix.scales
    block = FP8.find_block(matrix.values.shape[1], columns, scales.shape[1:]) if matrix.bits == 8 else None
    step = block[1] if block else activations.BLOCK
    return tile if tile.block_k == step else replace(tile, block_k=step)


def input_operands(rows: Rows, width: int, tile: Tile, gpu: GPU) -> tuple[Any, RowPointers | None]:
    """A GEMM's rows of `width` values. Packed ones come as their codes, and again for their scales."""
    base, block = rows.tokens if isinstance(rows, Gathered) else rows, (tile.block_m, tile.block_k)
    if not activations.is_packed(base):
        return row_operand(rows, block, gpu), None
    codes = base[:, : activations.code_bytes(width)].view(torch.float8_e4m3fn if has_fp8_mma(gpu) else torch.uint8)
    operand = row_operand(rows._replace(tokens=codes) if isinstance(rows, Gathered) else codes, block, gpu)
    return operand, row_pointers(rows)


@triton.jit
def _halves(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _mxfp4_operand(data, scales, largest, HAS_FP8_MMA: tl.constexpr):
    """The weights, divided by 2**-13 times the `largest` of the `scales` that meet in a sum.

    e5m2 is the upper byte of a float16, and has a bit to spare for e2m1. It is exact down to 2**-26 of that scale.
    """
    exponents = tl.maximum(scales.to(tl.int32) - largest.to(tl.int32), -64) + _HEADROOM
    factors = from_bits(exponents + 127 << 23).to(tl.float16)
    nibbles = tl.interleave(data << 4, data).to(tl.int8, bitcast=True).to(tl.int16) << 5
    values = _halves(nibbles & -0x7200) * 2**14
    bits = (in_blocks(values, scales) * factors[:, :, None]).reshape(values.shape).to(tl.uint16, bitcast=True)
    return (bits >> 8).to(tl.uint8).to(tl.float8e5, bitcast=True) if HAS_FP8_MMA else _halves(bits & 0xFF00)


@triton.jit
def _add_step(total, weights, weight_scales, codes, span, scales, k, WIDTH: tl.constexpr):
    """Add the step at column `k` of a span. `weights` has a row for each of the total's, with its scale."""
    PADDED: tl.constexpr = (WIDTH + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    values = e4m3_operand(load_rows(codes, span, k, PADDED, weights.shape[1]), False)
    row_scales = tl.load(first_scales(scales, WIDTH) + k // BLOCK, mask=scales[1] & (k < WIDTH), other=0.0)
    return tl.fma(tl.dot(weights, values.T), weight_scales[:, None] * row_scales[None, :], total)


@triton.jit
def multiply_fp8_by_rows(codes, packed, start, end, matrix, expert, rows, live, TILE: tl.constexpr):
    """Forward's product of the packed rows from `start` on with those of an expert's `rows` that are `live`."""
    K: tl.constexpr = matrix.shape[1]
    span, scale_span = find_rows(codes, start, end, TILE.block_m), find_rows(packed, start, end, TILE.block_m)
    total, ahead = new_total(rows.shape[0], TILE.block_m), load_scales(matrix, expert, rows, live, 0, TILE.block_k)
    for k in range(0, K, TILE.block_k):
        scales, after = ahead, k + TILE.block_k
        ahead = load_scales(matrix, expert, rows, live & (after < K), after, TILE.block_k)
        weights = load_codes(matrix, expert, rows, live, k, TILE.block_k)
        if matrix.format == "fp8":
            weights, factors = e4m3_operand(weights, True), scale_values(scales.reshape(rows.shape))
        else:
            largest = tl.max(scales, axis=1).to(tl.uint8)
            weights = _mxfp4_operand(weights, scales, largest[:, None], matrix.has_fp8_mma)
            factors = scale_values(largest) * 2.0**-_HEADROOM
        total = _add_step(total, weights, factors, codes, span, scale_span, k, K)
    return total.T


@triton.jit
def multiply_fp8_by_columns(
    total, codes, packed, start, end, FIRST: tl.constexpr, WIDTH: tl.constexpr, matrix, expert, column,
    TILE: tl.constexpr,
):  # fmt: skip
    """Add backward's product with an expert's columns from `column` on, to a total that has a row for each of those.

    The matrix's rows meet the columns from FIRST on of packed rows of WIDTH values. Where FIRST is within a block, as
    for the second of a pair, each block of the matrix lies across two of theirs, and takes two steps.
    """
    N: tl.constexpr = matrix.shape[0]
    STEP: tl.constexpr = TILE.block_k
    TURNS: tl.constexpr = 2 if FIRST % STEP else 1
    span, scale_span = find_rows(codes, start, end, TILE.block_m), find_rows(packed, start, end, TILE.block_m)
    columns = column + tl.arange(0, TILE.block_n)
    for turn in range((N + STEP - 1) // STEP * TURNS):
        block, k = turn // TURNS, (FIRST // STEP + (turn + TURNS - 1) // TURNS) * STEP
        rows = k - FIRST + tl.arange(0, STEP)
        live = rows < N if TURNS == 1 else (rows >= block * STEP) & (rows < tl.minimum(block * STEP + STEP, N))
        weights = load_codes(matrix, expert, rows, live, column, TILE.block_n)
        if matrix.format == "fp8":
            first = matrix.scales + expert.to(tl.int64) * matrix.scale_strides[0] + block * matrix.scale_strides[1]
            scales = tl.load(first + columns // STEP * matrix.scale_strides[2], mask=columns < matrix.shape[1], other=0)
            weights, factors = e4m3_operand(weights, True), scale_values(scales)
        else:
            scales = load_scales(matrix, expert, rows, live, column, TILE.block_n)
            largest = tl.max(scales, axis=0).to(tl.uint8)
            weights = _mxfp4_operand(weights, scales, largest[None, :], matrix.has_fp8_mma)
            factors = scale_values(largest) * 2.0**-_HEADROOM
            factors = factors[:, None].broadcast_to(factors.shape[0], matrix.block[1]).reshape(columns.shape)
        total = _add_step(total, weights.T, factors, codes, span, scale_span, k, WIDTH)
    return total
