"""Simulated time, which is worked out behind the programs, as a GPU works behind its host.

A program never needs to know what time it is, only what must come after what. So it chains `Moment`s, and SimPy
gives them their times later.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import simpy

from sparsemesh.sim.mesh.fabric import Link
from sparsemesh.sim.mesh.network import Network
from sparsemesh.sim.result import Op

Process = Generator[simpy.Event, Any, float]


class Moment(NamedTuple):
    """So many seconds after the time that an event will have as its value."""

    event: simpy.Event
    later: float = 0

    @property
    def seconds(self) -> float:
        """Only once the event has happened."""
        return float(self.event.value or 0) + self.later


class Transfer(NamedTuple):
    """Bytes to move: after `latency`, `size` times its load goes over each link, in `seconds` if nothing else does."""

    latency: float
    loads: Mapping[Link, float]
    size: float
    seconds: float


@dataclass(eq=False)
class Stream:
    """Work that happens in order. `tail` is when all that it has been given will be done."""

    timeline: "Timeline"
    name: str
    tail: Moment
    _polled: tuple[Moment, float] | None = None

    def advance(self, seconds: float) -> None:
        """Be busy for a while."""
        self.tail = Moment(self.tail.event, self.tail.later + seconds)

    def poll(self) -> float:
        """Pass the time of one poll, and return for how long nothing else was done.

        Each poll of an idle loop is a little longer, so that a long wait takes few of them, and ends at most 3% late.
        """
        idle = self._polled[1] if self._polled and self._polled[0] is self.tail else 0
        self.advance(step := max(1e-6, 0.03 * idle))
        self._polled = (self.tail, idle + step)
        return idle

    def run(self, op: Op) -> None:
        """Add and log an op that needs no link. Its `end` is its length."""
        self.timeline.local_ops.append((self.tail, op))
        self.advance(op.end)

    def wait(self, moment: Moment) -> None:
        """Go on no earlier than this."""
        self.tail = self.timeline.latest(self.tail, moment)


class Timeline:
    """The clock, the network and the log of one run."""

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self.network = Network(self.env)
        self.zero = Moment(self.env.timeout(0, 0.0))
        self.local_ops: list[tuple[Moment, Op]] = []
        self._transfers: list[Op] = []

    def latest(self, first: Moment, second: Moment) -> Moment:
        """The later of two."""
        if first.event is second.event:
            return first if first.later >= second.later else second
        return Moment(self.env.process(self._latest([first, second])))

    def reach(self, *moments: Moment) -> Process:
        """Let the clock get to the last of them."""
        seconds = yield from self._latest(list(moments))
        if seconds > self.env.now:
            yield self.env.timeout(seconds - self.env.now)
        return seconds

    def transfer(self, after: list[Moment], what: Transfer, log: Callable[[float, float], Iterator[Op]]) -> Moment:
        """Move bytes as soon as all of `after` have come. `log` gets the start and the end, which is returned."""

        def process() -> Process:
            yield from self.reach(*after)
            start = self.env.now
            yield self.env.timeout(what.latency)
            yield self.network.transfer(what.loads, what.size, what.seconds)
            self._transfers += log(start, self.env.now)
            return self.env.now

        return Moment(self.env.process(process()))

    def op_log(self) -> list[Op]:
        """Once the clock has run out."""
        local = (
            op._replace(posted=(start := moment.seconds), start=start, end=start + op.end)
            for moment, op in self.local_ops
        )
        return sorted([*local, *self._transfers], key=lambda op: (op.start, op.rank))

    def _latest(self, moments: list[Moment]) -> Process:
        for moment in moments:
            yield moment.event
        return max(moment.seconds for moment in moments)
