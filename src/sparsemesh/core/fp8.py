"""Rounding rows to e4m3, each with a scale of its own."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """From float32 `[..., C]`: the codes, and their scales as float32 `[..., 1]`.

    A scale is the least power of two, from 2**-126 on, that brings its row's largest value to 448 or under. A row with
    an infinity or a NaN gets zeros, and NaN as its scale.
    """
    largest = rows.abs().amax(-1, keepdim=True)
    is_finite = largest.isfinite()
    # 448 is 1.75 * 2**8, so the addition carries into the exponent where the mantissa is over 1.75.
    exponents = ((largest.where(is_finite, 0).view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp(min=1)
    scales = (exponents << 23).view(torch.float32)
    return (rows / scales).where(is_finite, 0).to(E4M3), scales.where(is_finite, torch.nan)
