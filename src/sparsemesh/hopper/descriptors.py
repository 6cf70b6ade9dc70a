"""Launches and their TMA descriptors as plain data, which a plan can make without a GPU."""

from typing import NamedTuple

import torch

from sparsemesh.hopper.compiler import Source

SWIZZLE_BYTES = 128
"""One row of a TMA box, and of an operand in shared memory."""


def box_width(dtype: torch.dtype) -> int:
    """The elements in one row of a TMA box."""
    return SWIZZLE_BYTES // dtype.itemsize


class TensorMap(NamedTuple):
    """A tensor of three dimensions, the contiguous one first, for TMA to copy in boxes of `box_width(dtype)`."""

    address: int
    dtype: torch.dtype
    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    """Of the second and the third dimension, in elements."""
    box: tuple[int, int]
    """Likewise."""


class Launch(NamedTuple):
    """A kernel of one argument: a struct of the maps, then the words. It must `wait_for_earlier_kernel`."""

    source: Source
    blocks: int
    threads: int
    shared_bytes: int
    maps: tuple[TensorMap | None, ...]
    words: tuple[int, ...]
    """Each takes eight bytes, and is an address or a number."""
    early: bool = True
    """Programmatic dependent launch: its blocks may take free SMs while the kernel ahead runs, and wait there."""
