"""The tensors that are alive on one device, or in one element's scratch."""

import gc
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from sparsemesh.sim.errors import OutOfMemoryError
from sparsemesh.sim.mesh.units import SIZE
from sparsemesh.sim.source import Line, calling_line

_LISTED = 12


@dataclass(slots=True)
class Allocation:
    """One storage."""

    size: int
    shape: torch.Size
    dtype: torch.dtype
    op: str
    line: Line
    watcher: "weakref.ref[UntypedStorage]"
    is_on_gpu: bool = False
    """Whether the program asked for CUDA, for it or for what it came from."""


class Memory:
    """Counts a storage from the op that makes it until its last tensor goes."""

    def __init__(self, name: str, capacity: float, cure: str, granule: int = 1) -> None:
        self._name, self.capacity, self._cure, self._granule = name, capacity, cure, granule
        self._live: dict[int, Allocation] = {}
        self.used = self.peak = self.recent_peak = 0

    def find(self, tensor: Tensor) -> Allocation | None:
        """None for a tensor that was made elsewhere."""
        return self._live.get(id(tensor.untyped_storage()))

    def counts(self, storage: UntypedStorage) -> bool:
        """Whether it was made here."""
        return id(storage) in self._live

    def add(self, tensor: Tensor, op: str) -> Allocation:
        """Count a new tensor. Raise OutOfMemoryError if it does not fit."""
        storage = tensor.untyped_storage()
        key = id(storage)  # torch keeps a storage's Python object for as long as the storage itself.
        if key not in self._live:
            watcher = weakref.ref(storage, lambda _: self._free(key))
            self._live[key] = Allocation(0, tensor.shape, tensor.dtype, op, calling_line(), watcher)
        self.resize(storage, storage.nbytes())
        return self._live[key]

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """Follow a storage that is counted to its new size."""
        if found := self._live.get(id(storage)):
            size = -(-size // self._granule) * self._granule
            self.borrow(size - found.size, found.op)
            self.used += size - found.size
            found.size = size

    def borrow(self, size: int, op: str) -> None:
        """Need this much more, if only for a moment."""
        if self.used + size > self.capacity:
            gc.collect()
        if self.used + size > self.capacity:
            raise OutOfMemoryError(self._explain(size, op))
        self.peak, self.recent_peak = max(self.peak, self.used + size), max(self.recent_peak, self.used + size)

    def _free(self, key: int) -> None:
        self.used -= self._live.pop(key).size

    def _explain(self, size: int, op: str) -> str:
        live = sorted((each for each in list(self._live.values()) if each.size), key=lambda each: -each.size)
        lines = [
            f"{self._name} is full: {op} needs {SIZE.show(size)}, and {SIZE.show(self.used)} of "
            f"{SIZE.show(self.capacity)} are in use; {self._cure}",
            f"  at {calling_line().quoted}",
            *(
                f"  live: {SIZE.show(each.size)}, {list(each.shape)} {str(each.dtype).removeprefix('torch.')}, "
                f"from {each.op} at {each.line}"
                for each in live[:_LISTED]
            ),
        ]
        if rest := live[_LISTED:]:
            lines.append(f"  live: {SIZE.show(sum(each.size for each in rest))} in {len(rest)} smaller tensors")
        return "\n".join(lines)
