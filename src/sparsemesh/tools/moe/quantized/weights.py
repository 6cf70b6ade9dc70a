"""Random quantized matrices, whose codes and scales are drawn where they will lie. No wider copy of them is made."""

from statistics import fmean

import torch
from torch import Tensor

from sparsemesh.moe.quantized.formats import E8M0, format_named
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.moe.quantized.weight import QuantizedWeight

_FP8_DEVIATION, _FP8_LARGEST = 112.0, 448.0
_DRAWN_AT_ONCE = 2**26
_SCALES_RMS = 1.35
"""Of 2 ** u, for u even in [-1.5, 1.5]. Neighbouring scales differ so much that taking the wrong one shows."""


def random_weight(
    shape: tuple[int, int, int], format: str, device: torch.device, seed: int, block: int | None = None,
    scale_dtype: torch.dtype | None = None,
) -> QuantizedWeight:  # fmt: skip
    """`[E, N, K]` weights that keep a row at about unit scale. The defaults are those of `quantize`."""
    like = quantize(torch.empty(shape, dtype=torch.bfloat16, device="meta"), format, block=block)
    data = torch.empty(like.data.shape, dtype=like.data.dtype, device=device)
    scales = data.new_empty(like.scales.shape, dtype=scale_dtype or like.scales.dtype)
    weight = QuantizedWeight(data, scales, format, shape)
    if device.type != "meta":
        _draw(weight, torch.Generator(device).manual_seed(seed))
    return weight


def _draw(weight: QuantizedWeight, generator: torch.Generator) -> None:
    """Fill a weight's tensors in place, a few experts at a time. Every 4-bit code is as likely as any other."""
    codebook, (_, rows, columns) = format_named(weight.format).codebook, weight.shape
    codes_rms = fmean(value**2 for value in codebook) ** 0.5 if codebook else _FP8_DEVIATION
    usual, step = columns**-0.5 / (codes_rms * _SCALES_RMS), max(_DRAWN_AT_ONCE // (rows * columns), 1)
    for data, scales in zip(weight.data.split(step), weight.scales.split(step), strict=True):
        if codebook:
            data.view(torch.uint8).random_(generator=generator)
        else:
            values = torch.empty_like(data, dtype=torch.bfloat16).normal_(0, _FP8_DEVIATION, generator=generator)
            data.copy_(values.clamp_(-_FP8_LARGEST, _FP8_LARGEST))
        factors = usual * torch.empty_like(scales, dtype=torch.float32).uniform_(-1.5, 1.5, generator=generator).exp2()
        if scales.dtype in E8M0:
            scales.view(torch.uint8).copy_(factors.log2().round() + 127)
        else:
            scales.copy_(factors)


def of_experts(weight: QuantizedWeight, experts: Tensor) -> QuantizedWeight:
    """A copy of the experts that have these indices."""
    data, scales = (each.view(torch.uint8)[experts].view(each.dtype) for each in (weight.data, weight.scales))
    return QuantizedWeight(data, scales, weight.format, (len(experts), *weight.shape[1:]))
