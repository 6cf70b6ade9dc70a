"""Tensors in the cubes' memories."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.errors import MismatchError

_DIMS = {"replicated": None, "rows": 0, "columns": -1}


class Position(NamedTuple):
    """A number for each level: where an element stands in that level's ring, or how long the ring is."""

    package: int
    cube: int
    element: int


class Region:
    """A part of a cube's memory, as a kernel sees it. Slice it like a tensor, and then load from it or store to it."""

    def __init__(self, values: Tensor, device: int) -> None:
        self._values, self._device = values, device
        self.shape, self.dtype = values.shape, values.dtype

    def __getitem__(self, index: Any) -> "Region":
        for part in index if isinstance(index, tuple) else (index,):
            if not (type(part) in (int, slice) or part is Ellipsis or part is None):
                raise TypeError(
                    f"a region takes integers and slices, not {type(part).__name__}; load it, and pick then"
                )
        with unmetered():
            return Region(self._values[index], self._device)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{list(self.shape)} {self.dtype} in the memory of device {self._device}>"


class Placed:
    """A tensor that is spread over a chip. The elements of a cube share one copy of what is replicated among them."""

    def __init__(self, tensor: Tensor, layout: Mapping[str, str], sizes: Position, devices: list[list[int]]) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensor must be a torch.Tensor, got {type(tensor).__name__}")
        for level, how in layout.items():
            if not isinstance(how, str) or how not in _DIMS:
                raise ValueError(f"{level} must be 'replicated', 'rows' or 'columns'; got {how!r}")
            if how != "replicated" and tensor.dim() == 0:
                raise ValueError(f"{level} is {how!r}, but tensor is a scalar; leave it replicated")
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._dims, self._sizes, self._devices = [_DIMS[layout[level]] for level in sizes._fields], sizes, devices
        self._shards = {
            at: self._part(tensor.detach(), at).to("cpu", copy=True, memory_format=torch.contiguous_format)
            for at in product(range(sizes.package), range(sizes.cube))
        }

    def shard(self, *, cube: int, package: int = 0) -> Tensor:
        """A copy of what one cube holds."""
        if (package, cube) not in self._shards:
            raise ValueError(
                f"cube must be below {self._sizes.cube} and package below {self._sizes.package}; got {cube}, {package}"
            )
        return self._shards[package, cube].clone()

    def gather(self) -> Tensor:
        """The whole tensor. Raise MismatchError if replicas have come to differ."""
        whole = torch.empty(self.shape, dtype=self.dtype)
        for at, shard in self._shards.items():
            first = tuple(0 if dim is None else place for dim, place in zip(self._dims, at, strict=False))
            if not torch.equal(
                *(each.reshape(-1).view(torch.uint8) for each in (shard, self._shards[first[0], first[1]]))
            ):
                raise MismatchError(
                    f"the replicas differ: cube {at[1]} of package {at[0]} holds other values than cube {first[1]} of "
                    f"package {first[0]}; read each with shard(cube=..., package=...)"
                )
            self._part(whole, at).copy_(shard)
        return whole

    def _region(self, at: Position) -> Region:
        shard = self._shards[at.package, at.cube]
        return Region(self._split(shard, 2, at.element), self._devices[at.package][at.cube])

    def _part(self, whole: Tensor, at: tuple[int, int]) -> Tensor:
        return self._split(self._split(whole, 0, at[0]), 1, at[1])

    def _split(self, tensor: Tensor, level: int, place: int) -> Tensor:
        """Where the size does not divide, the first parts are one longer."""
        dim = self._dims[level]
        return tensor if dim is None else tensor.tensor_split(self._sizes[level], dim)[place]
