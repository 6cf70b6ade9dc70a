"""Grouped products on the kernel of pipeline.cuh, as plain data, and starting them."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.card import Card
from sparsemesh.hopper.compiler import Source

THREADS = 512
SHARED_BYTES = 227 * 1024
X = {"queues": 2, "overlap": True, "clock": None}


class TensorMap(NamedTuple):
    """Three dimensions of 16-bit values, the contiguous one first, for TMA to copy in boxes 64 wide."""

    address: int
    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    """Of the second and the third dimension, in values."""
    box: tuple[int, int]
    """Likewise."""


class Product(NamedTuple):
    """One launch. Its kernel's argument is the maps, then `Groups` and `independent`, then the fields."""

    source: Source
    cluster: int
    maps: tuple[TensorMap | None, ...]
    fields: tuple[int, ...]
    """Each takes eight bytes: an address, or a number."""


def start(products: Sequence[Product], offsets: Tensor, card: Card, *, independent_from: int | None = None) -> None:
    """Launch products over the groups of `offsets`, in order, on the current stream. Those not compiled yet are first.

    From number `independent_from` on, no product may write what another of them touches: they overlap.
    """
    from sparsemesh.hopper import driver

    device = offsets.device.index
    kernels = driver.load([product.source for product in products], device, SHARED_BYTES)
    claimed = torch.zeros(2 * len(products), dtype=torch.int32, device=offsets.device) if X["clock"] is None else X["clock"]()
    sides, stream = driver.find_sides(device, card.multiprocessors), driver.current_stream(device)
    for number, (product, kernel) in enumerate(zip(products, kernels, strict=True)):
        independent = independent_from is not None and number > independent_from and X["overlap"]
        groups = (offsets.data_ptr(), claimed.data_ptr() + 8 * number, sides, offsets.numel() - 1, X["queues"])
        fields = (*groups, independent, *product.fields)
        argument = b"".join(map(driver.encode, product.maps)) + struct.pack(f"{len(fields)}q", *fields)
        kernel.launch(card.multiprocessors // product.cluster * product.cluster, THREADS, stream, argument)
