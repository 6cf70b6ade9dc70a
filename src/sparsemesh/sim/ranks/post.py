"""One rank's part in a collective or a message."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from sparsemesh.sim.engine import Task
from sparsemesh.sim.source import Line
from sparsemesh.sim.timeline import Moment


@dataclass(eq=False)
class Post:
    """A call. Its tensors count as one flat buffer each way."""

    op: str
    dtype: torch.dtype
    sends: list[Tensor]
    receives: list[Tensor]
    counts: tuple[int, ...]
    """The elements of the buffer, or of each rank's chunk of it. In all_to_all, of the chunks that are sent."""
    counts_received: tuple[int, ...] = ()
    """In all_to_all."""
    peer: int | None = None
    """A root or a message's other end, by its place in the group."""
    operator: str | None = None
    factor: float | Tensor = 1
    tag: int = 0

    line: Line = field(init=False)
    task: Task = field(init=False)
    place: int = field(init=False)
    ready: Moment = field(init=False)
    done: Moment | None = field(default=None, init=False)
    """Set when every rank that it needs has come."""

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(self.counts) * self.dtype.itemsize

    def disagreement(self, other: "Post") -> str | None:
        """What two posts of one collective differ in."""
        differences = {
            "op": self.op != other.op,
            "dtype": self.dtype != other.dtype,
            "size": self.counts != other.counts and self.op != "all_to_all",
            "root": self.peer != other.peer,
            "reduce op": self.operator != other.operator,
        }
        return next((what for what, differs in differences.items() if differs), None)
