"""FP8 activations: their rounding, and how a rounded row lies in memory.

A row is cut into blocks of 128 columns, of which the last may be short. A block's scale is the least power of two that
brings its largest value to 448 or under, and at least 2**-126. Each value is divided by it, which is exact, and rounded
to the nearest e4m3, with ties to even. A block with an infinity or a NaN gets zeros, and NaN as its scale.

A **packed row** is uint8: the e4m3 codes, zeros up to a multiple of 128 bytes, the float32 scales, and unused bytes
up to such a multiple again. So whatever moves rows moves their scales too, and a GEMM reads the codes along K.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.fp8 import round_rows
from sparsemesh.moe.quantized.formats import FP8, MXFP4

BLOCK = 128
ALIGNMENT = BLOCK
"""The codes are whole blocks, and a block is a cache line."""
WEIGHT_FORMATS = (FP8.name, MXFP4.name)
"""Those whose codes an FP8 MMA can take without rounding them."""


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def code_bytes(width: int) -> int:
    """Where the scales start in a packed row of so many values."""
    return _aligned(width)


def row_bytes(width: int) -> int:
    """The whole of such a row."""
    return code_bytes(width) + _aligned(4 * -(-width // BLOCK))


def is_packed(rows: Tensor) -> bool:
    """Whether activations are packed rows, and not floats."""
    return rows.dtype == torch.uint8


def new_rows(like: Tensor, count: int, width: int, dtype: torch.dtype, fp8: bool) -> Tensor:
    """A buffer for `[count, width]` activations: packed with `fp8`, and else of `dtype`."""
    return like.new_empty(count, row_bytes(width) if fp8 else width, dtype=torch.uint8 if fp8 else dtype)


def _encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """From `[..., C]`: e4m3 `[..., blocks, 128]`, and float32 `[..., blocks, 1]`."""
    return round_rows(F.pad(values.float(), (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)))


def _decode(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Exact, except that what was rounded up past the dtype's largest number becomes that."""
    largest, wide = torch.finfo(dtype).max, torch.promote_types(dtype, torch.float32)
    return (values.to(wide) * scales).clamp(-largest, largest).to(dtype)


def rounded(values: Tensor) -> Tensor:
    """`[..., C]` as FP8 holds it, in its own dtype."""
    return _decode(*_encode(values), values.dtype).flatten(-2)[..., : values.shape[-1]]


def pack(values: Tensor) -> Tensor:
    """The packed rows of `[R, C]`."""
    codes, scales = (each.flatten(1).view(torch.uint8) for each in _encode(values))
    rows = torch.cat([codes, scales], 1)
    return F.pad(rows, (0, row_bytes(values.shape[1]) - rows.shape[1]))


def unpack(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """The `[R, width]` values of packed rows."""
    scales = rows[:, code_bytes(width) :].view(torch.float32).repeat_interleave(BLOCK, 1)[:, :width]
    return _decode(rows[:, :width].view(torch.float8_e4m3fn), scales, dtype)
