"""Decides from the ranks' pulses whether the job is over, and which rank is to blame.

When one rank dies or sticks, the others raise or wait. The aim is to name that one, and not its victims.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

BEAT_SECONDS = 0.2
START_SECONDS = 60
"""The least that a process gets to start, however short the timeout."""
SILENT_SECONDS = 1.5
"""A rank that has missed its beats for this long is a suspect, once something is known to be wrong."""
_MOST_RANKS_NAMED = 8


class State(Enum):
    """Of a rank."""

    running = auto()
    done = auto()
    raised = auto()
    died = auto()


class Pulse(NamedTuple):
    """The latest on one rank."""

    beats: int = 0
    steps: int = 0
    step: str = "starting"
    line: str | None = None
    """Where it is in the source, unless it is waiting for others."""
    state: State = State.running
    error: str = ""


class Fault(NamedTuple):
    """Why a job ended early."""

    ranks: list[int]
    step: str
    message: str


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 2" or "ranks 0, 1, 3"."""
    more = f" and {len(ranks) - _MOST_RANKS_NAMED} more" if len(ranks) > _MOST_RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_RANKS_NAMED]))}{more}"


class Watchdog:
    """Every time is the caller's own, so the ranks need no common clock."""

    def __init__(self, size: int, timeout: float, now: float) -> None:
        """Watch `size` ranks, each of which may spend `timeout` seconds on a step."""
        self.pulses = [Pulse()] * size
        self._timeout, self._began = timeout, now
        self._heard, self._moved = [now] * size, [now] * size
        self._all_started: float | None = None
        self._alarm: tuple[float, Fault] | None = None

    @property
    def all_done(self) -> bool:
        """Whether every rank has finished."""
        return all(pulse.state == State.done for pulse in self.pulses)

    @property
    def suspicion(self) -> Fault | None:
        """The first alarm, if there has been one."""
        return self._alarm[1] if self._alarm else None

    def hear(self, rank: int, pulse: Pulse, now: float) -> None:
        """Take note of a pulse. One that is the same as the last is no sign of life."""
        last, self.pulses[rank] = self.pulses[rank], pulse
        if pulse != last:
            self._heard[rank] = now
        if pulse.steps != last.steps:
            self._moved[rank] = now
        if last.steps == 0 and all(other.steps for other in self.pulses):
            self._all_started = now
        if pulse.state == State.raised:
            self.alarm(self.blame([rank], "failed", f": {pulse.error}"), now)

    def alarm(self, fault: Fault, now: float) -> None:
        """End the job for this reason, unless a rank soon turns out to be dead or silent, which would explain it."""
        self._alarm = self._alarm or (now, fault)

    def fault(self, now: float) -> Fault | None:
        """The reason to end the job now, if there is one."""
        if dead := [rank for rank, pulse in enumerate(self.pulses) if pulse.state == State.died]:
            return self.blame(dead, "died", f" ({self.pulses[dead[0]].error})")
        running = [rank for rank, pulse in enumerate(self.pulses) if pulse.state == State.running]
        if self._alarm:
            raised_at, fault = self._alarm
            settled = now - raised_at > SILENT_SECONDS + 2 * BEAT_SECONDS or not running
            return (self._silent(running, now) or fault) if settled else None
        if self._all_started is None:
            if now - self._began < (allowed := max(self._timeout, START_SECONDS)):
                return None
            absent = [rank for rank in running if self.pulses[rank].steps == 0]
            return Fault(absent, Pulse().step, f"{name_ranks(absent)} did not start in {allowed:g} s")
        if any(now - max(self._moved[rank], self._all_started) >= self._timeout for rank in running):
            return self._silent(running, now) or self._stuck(running)
        return None

    def blame(self, ranks: Sequence[int], what: str, why: str = "") -> Fault:
        """A fault of those of the ranks that are furthest behind."""
        fewest = min(self.pulses[rank].steps for rank in ranks)
        behind = [rank for rank in ranks if self.pulses[rank].steps == fewest]
        step = self.pulses[behind[0]].step
        return Fault(behind, step, f"{name_ranks(behind)} {what} in {step}{why}")

    def _silent(self, running: Sequence[int], now: float) -> Fault | None:
        silence = min(SILENT_SECONDS, 0.75 * self._timeout)
        silent = [rank for rank in running if self.pulses[rank].steps and now - self._heard[rank] > silence]
        return self.blame(silent, "stopped answering", ": frozen, killed or cut off") if silent else None

    def _stuck(self, running: Sequence[int]) -> Fault:
        what = f"got stuck for {self._timeout:g} s"
        if busy := [rank for rank in running if self.pulses[rank].line]:
            first = min(busy, key=lambda rank: self.pulses[rank].steps)
            return self.blame(busy, what, f", at {self.pulses[first].line}")
        return self.blame(running, what, ", waiting in the backend")
