"""`LoRA`, and the check of its scale."""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

MAX_RANK = 256


class LoRA(NamedTuple):
    """Low-rank adapters on the experts: each expert's matrix W acts as `W + scale * B @ A`.

    Either pair of factors may be None, and each has a rank r of its own, from 1 to 256. They may have any strides, and
    be float32 beside 16-bit experts.

    Attributes:
        gate_up_a: `[E, r, H]`.
        gate_up_b: `[E, 2I, r]`, with its rows in the order of `gate_up`'s, and the gate first beside a pair.
            `[E, I, r]` for an ungated activation.
        down_a: `[E, r, I]`.
        down_b: `[E, H, r]`.
        scale: A number, or one for `gate_up` and one for `down`. PEFT's is `lora_alpha / r`.
    """

    gate_up_a: Tensor | None = None
    gate_up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    scale: float | tuple[float, float] = 1.0


def scales_of(lora: LoRA) -> tuple[float, float]:
    """`gate_up`'s and `down`'s."""
    scales = lora.scale if isinstance(lora.scale, (tuple, list)) else (lora.scale, lora.scale)
    if len(scales) != 2:
        raise ValueError(f"lora.scale must be one number, or one for gate_up and one for down; got {len(scales)}")
    for scale in scales:
        if isinstance(scale, bool) or not isinstance(scale, (float, int, torch.SymFloat, torch.SymInt, Real)):
            raise TypeError(f"lora.scale must be a number, got {type(scale).__name__}; to learn it, multiply B by it")
        if not -math.inf < scale < math.inf:
            raise ValueError(f"lora.scale must be finite, got {scale}")
    return float(scales[0]), float(scales[1])
