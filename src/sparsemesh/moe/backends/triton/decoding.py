"""From a tile's packed bytes and scales to its weights.

Every step is elementwise, so Triton can decode in the layout of the dot's operand. Four-bit codes become bfloat16 two
at a time, as in hopper/decoding.cuh. All else goes through float32, and has the bits of `formats.decode`.
"""

import torch
import triton
import triton.language as tl

from sparsemesh.moe.quantized.formats import NF4


def _nf4_assembly() -> str:
    """PTX from four bytes to their four pairs. `prmt` looks up four bytes among eight at once."""
    halves = torch.tensor(NF4.codebook, dtype=torch.bfloat16, device="cpu").view(torch.uint8).view(16, 2)
    lower, upper = ([word % 2**32 for word in each.contiguous().view(torch.int32).tolist()] for each in halves.T)
    lines = [
        "and.b32 places, $4, 0x77777777",
        "shr.u32 sides, $4, 1",
        "lop3.b32 sides, sides, 0x44444444, 0x32103210, 0xea",
    ]
    for pair in (0, 2):
        for name, table in (("low", lower), ("high", upper)):
            lines += [
                f"prmt.b32 early, {table[0]}, {table[1]}, places",
                f"prmt.b32 late, {table[2]}, {table[3]}, places",
            ]
            lines += [f"prmt.b32 {name}, early, late, sides"]
        lines += [f"prmt.b32 ${pair}, low, high, 0x4051", f"prmt.b32 ${pair + 1}, low, high, 0x6273"]
        lines += ["shr.u32 places, places, 16", "shr.u32 sides, sides, 16"]
    return "{ .reg .b32 places, sides, early, late, low, high; " + "; ".join(lines) + "; }"


_NF4, _NF4_ASSEMBLY = tl.constexpr(NF4.codebook), tl.constexpr(_nf4_assembly())


@triton.jit
def from_bits(bits):
    """The float32 with an int32's bits."""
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
def code_values(codes, FORMAT: tl.constexpr):
    """Float32, from int32 codes. A small float's bits, moved to a float32's places, lack only its exponent's bias."""
    if FORMAT == "fp8":
        values = from_bits((codes << 24 >> 4) & -0x78100000) * 2.0**120
        values = tl.where(tl.abs(values) > 448, float("nan"), values)
    elif FORMAT == "mxfp4":
        values = from_bits((codes << 28 >> 6) & -0x7E400000) * 2.0**126
    elif FORMAT == "int4":
        values = from_bits(codes & 15 | 0x4B000000) - (2.0**23 + 8)
    else:
        values = _look_up(codes, _NF4, 0, 16)
    return values


@triton.jit
def in_blocks(values, scales):
    """`[rows, blocks, columns of a block]`."""
    return values.reshape(values.shape[0], scales.shape[1], values.shape[1] // scales.shape[1])


@triton.jit
def scale_values(scales):
    """The float32 numbers that stored scales stand for. Bytes are e8m0."""
    if scales.dtype == tl.uint8:
        exponents = scales.to(tl.int32)
        factors = from_bits(exponents << 23 | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0))
    else:
        factors = scales.to(tl.float32)
    return factors


@triton.jit
def _through_float32(data, scales, FORMAT: tl.constexpr):
    codes = data.to(tl.int32)
    if FORMAT == "fp8":
        values = code_values(codes, FORMAT)
    else:
        low, high = code_values(codes, FORMAT), code_values(codes >> 4, FORMAT)
        values = tl.interleave(high, low) if FORMAT == "nf4" else tl.interleave(low, high)
    factors = scale_values(scales)
    return (in_blocks(values, scales) * factors[:, :, None]).reshape(values.shape)


@triton.jit
def _fma_pairs(one, other, term):
    """On int32 that each hold two bfloat16. Before sm_90 there is no other arithmetic on such pairs."""
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [one, other, term], tl.int32, True, 1)


@triton.jit
def _times(one, other):
    return _fma_pairs(one, other, tl.full([1, 1, 1], -0x7FFF8000, tl.int32))


@triton.jit
def _twice(bits):
    """A bfloat16's bits in both halves."""
    return (bits << 16 | bits)[:, :, None]


@triton.jit
def _rounded(values):
    """The bits of the nearest bfloat16."""
    return values.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _in_pairs(data, scales, FORMAT: tl.constexpr):
    data = in_blocks(data, scales)
    codes, ones = data.to(tl.int32), tl.full([1, 1, 1], 1, tl.int32)
    if FORMAT == "mxfp4":
        tiny = codes * 0x40040 & 0x01C001C0 | tl.mul(codes, 0x1001000, sanitize_overflow=False) & -0x7FFF8000
        pairs = _times(_times(tiny, ones * 0x7E807E80), _twice(tl.maximum(scales.to(tl.int32) << 7, 0x40)))
    elif FORMAT == "int4":
        values = _fma_pairs(codes * 0x1001 & 0x000F000F | 0x43004300, ones * 0x3F803F80, ones * -0x3CF73CF8)
        pairs = _times(values, _twice(scales.to(tl.uint16, bitcast=True).to(tl.int32)))
    else:
        values = tl.inline_asm_elementwise(_NF4_ASSEMBLY, "=r,=r,=r,=r,r", [data], tl.int32, True, 4)
        large = _rounded(scales)
        pairs = _fma_pairs(values, _twice(large), _times(values, _twice(_rounded(scales - from_bits(large << 16)))))
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.reshape(data.shape[0], 2 * data.shape[1] * data.shape[2]).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode(data, scales, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """`data` is uint8, with a row for each of `scales`, whose columns divide its own evenly."""
    if tl.bfloat16 == DTYPE and FORMAT != "fp8" and (FORMAT != "int4" or scales.dtype == tl.bfloat16):
        weights = _in_pairs(data, scales, FORMAT)
    else:
        weights = _through_float32(data, scales, FORMAT).to(DTYPE)
    return weights
