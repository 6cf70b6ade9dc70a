"""Describing tensors and numbers to the kernels."""

import struct

from torch import Tensor

from sparsemesh.hopper.launch import View

VECTOR = 8
"""The 16-bit values in 16 bytes."""
NO_PAGES = 2**30
"""Without a table, a sequence is one page that holds any length."""


def float_word(number: float) -> int:
    """Its bits in float32."""
    return int.from_bytes(struct.pack("f", number), "little")


def outer_strides(tensor: View | Tensor) -> list[int]:
    """All but the last. That of a dimension of size 1 may be anything, so it becomes one that always passes."""
    strides = tensor.strides if isinstance(tensor, View) else tensor.stride()
    vector = 16 // tensor.dtype.itemsize
    return [stride if size > 1 else vector for size, stride in zip(tensor.shape[:-1], strides, strict=False)]


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes."""
    return tensor.data_ptr() % 16 == 0 and all(stride * tensor.itemsize % 16 == 0 for stride in outer_strides(tensor))


def addresses(*tensors: View | None) -> list[int]:
    """One that is not there is a null pointer."""
    return [each.address if each else 0 for each in tensors]
