"""Rounding activations to FP8 on the device, and reading them back. The bytes are those of `quantized.activations`.

The rounding is spelled in integers and one addition, so that every GPU and the interpreter run the same steps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.triton.activation import rounded
from sparsemesh.moe.backends.triton.decoding import code_values, from_bits
from sparsemesh.moe.backends.triton.gemm import Schedule, read_block
from sparsemesh.moe.backends.triton.operands import find_rows, load_rows, row_pointers, store_block
from sparsemesh.moe.backends.triton.permute import token_grid
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.quantized import activations

BLOCK, ALIGNMENT = tl.constexpr(activations.BLOCK), tl.constexpr(activations.ALIGNMENT)
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_INFINITY = tl.constexpr(0x7F800000)


def fills_blocks(width: int) -> bool:
    """An epilogue can pack only whole blocks, since a scale depends on all of one."""
    return width % activations.BLOCK == 0


@triton.jit
def packed_span(base, rows, live, WIDTH: tl.constexpr):
    """As `find_rows` gives it, for some rows of a contiguous tensor."""
    SCALES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK * 4
    PIECES: tl.constexpr = (WIDTH + ALIGNMENT - 1) // ALIGNMENT + (SCALES + ALIGNMENT - 1) // ALIGNMENT
    return base + rows.to(tl.int64) * (PIECES * ALIGNMENT), live


@triton.jit
def first_scales(span, WIDTH: tl.constexpr):
    """Pointers to the first scale of each row."""
    return (span[0] + (WIDTH + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT).to(tl.pointer_type(tl.float32), bitcast=True)


@triton.jit
def _nearest_codes(values):
    """Of float32 values up to 448. Adding 2**20 times a value's power of two leaves three bits of its mantissa."""
    bits = values.to(tl.int32, bitcast=True)
    power = tl.maximum(bits & _INFINITY, 121 << 23)  # Under 2**-6, the steps are those of e4m3's subnormals.
    large = power + (20 << 23)
    steps = (tl.abs(values) + from_bits(large)).to(tl.int32, bitcast=True) - large
    return (steps + ((power >> 20) - (121 << 3)) | bits >> 24 & 0x80).to(tl.uint8)


@triton.jit
def encode(tile):
    """The codes and the scales of a float32 tile of whole blocks."""
    blocks = tile.reshape(tile.shape[0], tile.shape[1] // BLOCK, BLOCK)
    # As integers, so that a NaN is the largest.
    largest = tl.minimum(tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=2), _INFINITY)
    exponents, is_finite = tl.maximum((largest + 0x1FFFFF >> 23) - 8, 1), largest < _INFINITY
    scaled = tl.where(is_finite[:, :, None], blocks * from_bits(254 - exponents << 23)[:, :, None], 0.0)
    return _nearest_codes(scaled).reshape(tile.shape), from_bits(tl.where(is_finite, exponents << 23, 0x7FC00000))


@triton.jit
def store_encoded(span, column, WIDTH: tl.constexpr, codes, scales):
    """Write what `encode` gave to the packed rows of a span, from `column` on."""
    PADDED: tl.constexpr = (WIDTH + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    columns = tl.multiple_of(column + tl.arange(0, codes.shape[1]), BLOCK)[None, :]
    blocks, live = column // BLOCK + tl.arange(0, scales.shape[1])[None, :], span[1][:, None]
    tl.store(span[0][:, None] + columns, codes, mask=live & (columns < PADDED))
    tl.store(first_scales(span, WIDTH)[:, None] + blocks, scales, mask=live & (blocks * BLOCK < WIDTH))


@triton.jit
def store_result(operand, start, end, column, WIDTH: tl.constexpr, tile, DTYPE: tl.constexpr):
    """`store_block`, where the rows may be packed. The tile is then rounded to DTYPE first."""
    if operand is None or isinstance(operand, tl.tensor_descriptor) or operand.base.dtype.element_ty != tl.uint8:
        store_block(operand, start, end, column, WIDTH, tile)
    else:
        inside = column + tl.arange(0, tile.shape[1]) < WIDTH
        codes, scales = encode(tl.where(inside[None, :], rounded(tile, DTYPE), 0.0))
        store_encoded(find_rows(operand, start, end, tile.shape[0]), column, WIDTH, codes, scales)


@triton.jit
def load_packed(span, column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr):
    """`load_rows` of packed rows, for columns within one block."""
    tl.static_assert(BLOCK % COLUMNS == 0)
    PADDED: tl.constexpr = (WIDTH + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    columns = tl.multiple_of(column + tl.arange(0, COLUMNS), COLUMNS)[None, :]
    codes = tl.load(span[0][:, None] + columns, mask=span[1][:, None] & (columns < PADDED), other=0)
    scales = tl.load(first_scales(span, WIDTH) + column // BLOCK, mask=span[1], other=0.0)
    values = code_values(codes.to(tl.int32), "fp8") * scales[:, None]
    if tl.float16 == DTYPE:  # Its largest numbers round up to 65536.
        values = tl.where(values > 65504, 65504.0, tl.where(values < -65504, -65504.0, values))
    return values.to(DTYPE)


@triton.jit
def load_floats(operand, span, column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """`load_rows` in float32, through pointers to rows that may be packed."""
    if operand.base.dtype.element_ty == tl.uint8:
        values = load_packed(span, column, WIDTH, COLUMNS, tl.float32)
    else:
        values = load_rows(operand, span, column, WIDTH, COLUMNS).to(tl.float32)
    return values


@triton.jit
def encode_token(row, column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """`encode` of some columns of the one row at this pointer."""
    columns = column + tl.arange(0, COLUMNS)[None, :]
    return encode(tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32))


@triton.jit
def store_token(out, row, is_live, column, WIDTH: tl.constexpr, codes, scales):
    """Write that to one row of contiguous `out`."""
    one = tl.zeros((1,), tl.int32)
    store_encoded(packed_span(out, one + row, (one == 0) & is_live, WIDTH), column, WIDTH, codes, scales)


@with_fma
@triton.jit
def _pack_tokens_kernel(
    tokens, stride, row_of_slot, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr
):
    """One program rounds COLUMNS of a token once, and writes them to its own row or to each of its slots'."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    codes, scales = encode_token(tokens + token * stride, column, WIDTH, COLUMNS)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = token if row_of_slot is None else tl.load(row_of_slot + token * TOP_K + choice)
        store_token(out, row, row >= 0, column, WIDTH, codes, scales)


def pack_tokens(tokens: Tensor, out: Tensor, row_of_slot: Tensor | None = None) -> None:
    """Pack `tokens [T, C]`, whose rows are contiguous, into `out`: in their own order, or in expert order."""
    (count, width), top_k = tokens.shape, 1 if row_of_slot is None else row_of_slot.shape[1]
    grid, columns = token_grid(count, max(width, activations.BLOCK))
    _pack_tokens_kernel[grid](tokens, tokens.stride(0), row_of_slot, out, width, top_k, columns)


@with_fma
@triton.jit
def _pack_rows_kernel(table, rows, out, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """One program takes one block of columns, of one block of an expert's rows."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    if tl.program_id(0) // BLOCKS >= tl.load(table):
        return
    _, start, end = read_block(table, tl.program_id(0) // BLOCKS)
    column = tl.program_id(0) % BLOCKS * BLOCK
    codes, scales = encode(load_floats(rows, find_rows(rows, start, end, ROWS), column, WIDTH, BLOCK))
    store_encoded(find_rows(out, start, end, ROWS), column, WIDTH, codes, scales)


def pack_rows(rows: Tensor, out: Tensor, schedule: Schedule, tile: Tile) -> None:
    """Pack what a GEMM on this schedule has written to `rows [R, C]`, where its epilogue could not."""
    grid, width = (schedule.most_blocks * -(-rows.shape[1] // activations.BLOCK),), rows.shape[1]
    _pack_rows_kernel[grid](
        schedule.table, row_pointers(rows), row_pointers(out), width, tile.block_m, num_warps=8, maxnreg=255
    )
