"""What a contract works with: one rank's view of a group, and the dtype, size and manner of the call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.compare import Moved, Reduced
from sparsemesh.checks.collectives.values import EVERYONE, NOBODY, Chunk, Op, pattern

LARGE_BYTES = 3 * 2**20
_SMALL = 7
_MARGIN_BYTES = 256
_MARGIN_FILL = 0xA5


class Buffers:
    """Device memory with a margin on each side, so that a write out of bounds shows.

    A contract gets the buffers of the one before it where they fit, as a training step does.
    """

    def __init__(self, device: torch.device) -> None:
        """Buffers will be on `device`."""
        self.device = device
        self._used: list[torch.Tensor] = []
        self._spare: list[torch.Tensor] = []

    def put(self, values: torch.Tensor) -> torch.Tensor:
        """A copy of the values on the device."""
        size = values.nbytes + 2 * _MARGIN_BYTES
        fits = self._spare and len(self._spare[0]) == size
        memory = self._spare.pop(0) if fits else torch.empty(size, dtype=torch.uint8, device=self.device)
        self._used.append(memory.fill_(_MARGIN_FILL))
        return memory.view(values.dtype).narrow(0, _MARGIN_BYTES // values.itemsize, len(values)).copy_(values)

    def release(self) -> bool:
        """End a contract. Return whether every margin is intact."""
        self._spare, self._used = self._used, []
        margins = [part for memory in self._spare for part in (memory[:_MARGIN_BYTES], memory[-_MARGIN_BYTES:])]
        return not margins or bool((torch.cat(margins) == _MARGIN_FILL).all())


@dataclass(frozen=True)
class Stage:
    """Ranks are named by their numbers in the group under test, inside its subgroups too."""

    group: dist.ProcessGroup
    members: Sequence[int]
    """The ranks of `group`, in its order."""
    everyone: Sequence[int]
    """The global rank of each rank under test."""
    buffers: Buffers = field(repr=False)
    serial: int = 0
    dtype: torch.dtype = torch.int64
    large: bool = False
    asynchronous: bool = False

    @property
    def place(self) -> int:
        """This rank's number within `group`."""
        return dist.get_rank(self.group)

    @property
    def rank(self) -> int:
        """This rank."""
        return self.members[self.place]

    def member(self, which: str) -> int:
        """The "first", "middle" or "last" rank."""
        return self.members[{"first": 0, "middle": len(self.members) // 2, "last": -1}[which]]

    def neighbour(self, step: int) -> int:
        """The rank that many places further round the ring."""
        return self.members[(self.place + step) % len(self.members)]

    def length(self, parts: int = 1) -> int:
        """The values in each of a buffer's parts. It is odd, so that no backend can cut it up evenly."""
        return LARGE_BYTES // self.dtype.itemsize // parts | 1 if self.large else _SMALL

    def chunk(self, source: int, destination: int = EVERYONE, parts: int = 1) -> Chunk:
        """What `source` sends to `destination`, as one of a buffer's parts."""
        return Chunk(self.serial, source, destination, self.length(parts))

    def send(self, *chunks: Chunk) -> torch.Tensor:
        """A buffer that holds the chunks."""
        return self.buffers.put(torch.cat([pattern(chunk, self.dtype) for chunk in chunks]))

    def blank(self, length: int) -> torch.Tensor:
        """A buffer to receive in, full of values that no rank sends."""
        return self.send(Chunk(self.serial, NOBODY, NOBODY, length))

    def moved(self, *chunks: Chunk) -> Moved:
        """The promise that this rank receives the chunks."""
        return Moved(self.rank, range(len(self.everyone)), self.dtype, chunks)

    def reduced(self, op: Op, destination: int = EVERYONE, parts: int = 1) -> Reduced:
        """The promise of a reduction that is long enough for each rank's term to matter."""
        chunk = Chunk(self.serial, self.rank, destination, max(self.length(parts), len(self.members) | 1))
        return Reduced(self.rank, self.members, self.dtype, op, chunk)

    def call(self, collective: Callable[..., Any], *arguments: object, **options: object) -> None:
        """Run a collective on the group, to its end."""
        handle = collective(*arguments, group=self.group, async_op=self.asynchronous, **options)
        self.wait([handle] if self.asynchronous else [])

    def meet(self) -> None:
        """Wait for every rank without the barrier: a maximum cannot be known before every rank has given its value."""
        self.call(dist.all_reduce, torch.zeros(1, device=self.buffers.device), op=dist.ReduceOp.MAX)

    def wait(self, handles: Sequence[Any]) -> None:
        """Wait for the handles, and then for the current stream alone, which is all that a handle promises to order."""
        for handle in handles:
            if handle is None:
                raise RuntimeError("an asynchronous call returned no handle")
            handle.wait()
        if self.buffers.device.type == "cuda":
            torch.cuda.current_stream(self.buffers.device).synchronize()
