"""Rotary position embedding, in the two layouts that the models use."""

import torch
from torch import Tensor

Angles = tuple[Tensor, Tensor]
"""The cosines and sines `[batch or 1, t, rope]`, in which the second half repeats the first."""


def rotate(x: Tensor, angles: Angles, *, interleaved: bool) -> Tensor:
    """Turn `x [batch, t, heads, rope]`, whose pairs are neighbours or half a row apart. They end half a row apart."""
    cos, sin = (each[:, :, None, : x.shape[3] // 2] for each in angles)
    real, imaginary = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, 3)
    return torch.cat((real * cos - imaginary * sin, imaginary * cos + real * sin), 3).to(x.dtype)
