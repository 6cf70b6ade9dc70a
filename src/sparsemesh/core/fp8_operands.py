"""e4m3 as an operand of Triton's dot: as it is where the tensor cores take FP8, and elsewhere as float16."""

import triton
import triton.language as tl

from sparsemesh.core.devices import GPU


def has_fp8_mma(gpu: GPU) -> bool:
    """Whether the tensor cores take FP8. Elsewhere Triton does not even know e4m3 as a type."""
    return gpu.arch >= 89


@triton.jit
def e4m3_operand(codes, MAY_BE_NAN: tl.constexpr):
    """Codes that came as bytes become float16. Their bits, moved to its places, lack only its exponent's bias."""
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        if MAY_BE_NAN:  # Only its code carries into the exponent's top bit.
            bits |= bits + 0x80 & 0x4000
        codes = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return codes
