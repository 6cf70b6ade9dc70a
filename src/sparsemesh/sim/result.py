"""What a simulation gives back. Every time in it is a prediction."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from sparsemesh.sim.mesh.fabric import Link
from sparsemesh.sim.mesh.topology import Topology


class Op(NamedTuple):
    """One entry of the op log. Times are in seconds."""

    rank: int
    op: str
    peer: int | None
    """The other end of a message, or a collective's root."""
    bytes: int
    start: float
    end: float
    hops: int
    """Those of a message's route, or of the longest chain of messages in a collective."""
    kind: Literal["compute", "communication", "memory"]
    lane: str
    """The stream, group or element that it ran on."""
    posted: float = 0
    """When its rank was ready for it. Until `start` it waited for other ranks, or for its turn."""
    detail: str = ""
    """A collective's algorithm, or a message's direction."""


class LinkLoad(NamedTuple):
    """What one direction of a wire carried."""

    link: Link
    bytes: int
    utilization: float
    """As a share of what it could have carried in the whole run."""


class Overlap(NamedTuple):
    """Where one rank's seconds went."""

    compute: float
    communication: float
    """With a transfer of its own under way."""
    exposed: float
    """The part of `communication` with nothing computed beside it."""
    waiting: float
    """Neither: ready for a transfer that other ranks were not."""


@dataclass(frozen=True)
class Result:
    """One run."""

    returns: list[Any] = field(repr=False)
    """What each rank's program returned."""
    seconds: float
    op_log: list[Op] = field(repr=False)
    """In order of `start`."""
    peak_memory: list[int] = field(repr=False)
    """Bytes, for each rank."""
    link_load: list[LinkLoad] = field(repr=False)
    """Every link that was used, the busiest first."""
    topology: Topology = field(repr=False)
    notes: list[str]
    """What the run had to assume."""

    @cached_property
    def overlap(self) -> list[Overlap]:
        """One for each rank."""
        by_rank: list[list[Op]] = [[] for _ in self.peak_memory]
        for op in self.op_log:
            by_rank[op.rank].append(op)
        return list(map(overlap_of, by_rank))


def link_loads(carried: dict[Link, float], seconds: float) -> list[LinkLoad]:
    """From the bytes of each link, and the length of the run."""
    loads = [LinkLoad(link, round(size), size / link.bandwidth / seconds) for link, size in carried.items()]
    return sorted(loads, key=lambda load: -round(load.utilization, 9))


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def overlap_of(ops: list[Op]) -> Overlap:
    """Over some of one rank's ops."""
    own = [(op.start, op.end) for op in ops if op.kind != "communication"]
    transfers = [(op.start, op.end) for op in ops if op.kind == "communication"]
    compute, busy = _covered(own), _covered(own + transfers)
    waiting = _covered((op.posted, op.end) for op in ops) - busy
    return Overlap(compute, _covered(transfers), max(busy - compute, 0), max(waiting, 0))
