"""Seeded random tensors, which on the meta device are only shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def sampler(device: torch.device, dtype: torch.dtype, seed: int) -> Callable[[tuple[int, ...], float], Tensor]:
    """Seeded normal values of a shape and a scale."""
    empty = partial(torch.empty, dtype=dtype, device=device)
    if device.type == "meta":
        return lambda shape, _: empty(shape)
    generator = torch.Generator(device).manual_seed(seed)
    return lambda shape, scale: empty(shape).normal_(0, scale, generator=generator)
