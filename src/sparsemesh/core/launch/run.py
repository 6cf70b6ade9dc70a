"""Runs a body on every rank, and ends them all as soon as one dies, raises or sticks.

A rank is always a child of the process that watches it, under torchrun too. So whatever happens to a rank, something
lives to say so.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

from sparsemesh.core.launch.job import Job
from sparsemesh.core.launch.local import LocalRanks
from sparsemesh.core.launch.meeting import local_meeting
from sparsemesh.core.launch.rank import Rank
from sparsemesh.core.launch.relay import Relay, StoreLostError
from sparsemesh.core.launch.watchdog import BEAT_SECONDS, START_SECONDS, Fault, State, Watchdog

Body = Callable[[Rank], object]
OnStep = Callable[[str, int], object]
OnTold = Callable[[int, Any], object]

_TICK_SECONDS = BEAT_SECONDS / 2
# How long the processes of a torchrun job wait for each other once it has gone wrong, since some may be gone.
_PARTING_SECONDS = 3


class Outcome(NamedTuple):
    """How a job went. Under torchrun every process gets the same."""

    told: list[list[Any]]
    """What each rank told, in order."""
    fault: Fault | None
    shared_gpus: bool
    """Whether ranks took turns on a GPU, on any machine."""


def run_ranks(
    job: Job, body: Body, *, on_step: OnStep | None = None, on_told: OnTold | None = None
) -> AbstractContextManager[Outcome]:
    """Run `body(rank)`, which must pickle, on every rank. By the time the `with` block is entered, none is left.

    Report inside the block. torchrun kills every process when one fails, so none leaves the block until all can.

    Args:
        job: From `plan_job`.
        body: The rank program.
        on_step: Told now and then the step that our first rank is in, and how many it has begun.
        on_told: Given the rank and the item, as our own ranks tell them.
    """
    run = _joined if job.joined_as else _alone
    return run(job, body, on_step or (lambda *_: None), LocalRanks(job, on_told))


def _ticks(job: Job, ranks: LocalRanks, watchdog: Watchdog, on_step: OnStep) -> Iterator[float]:
    """The time, after each spell of listening to our own ranks."""
    while True:
        ranks.listen(watchdog, _TICK_SECONDS)
        pulse = watchdog.pulses[job.own_ranks[0]]
        on_step(pulse.step, pulse.steps)
        yield time.monotonic()


@contextmanager
def _alone(job: Job, body: Body, on_step: OnStep, ranks: LocalRanks) -> Iterator[Outcome]:
    with local_meeting() as meeting, ranks:
        ranks.start(meeting, body)
        watchdog = Watchdog(job.size, job.timeout, time.monotonic())
        for now in _ticks(job, ranks, watchdog, on_step):
            if (fault := watchdog.fault(now)) or watchdog.all_done:
                break
    yield Outcome(list(ranks.told.values()), fault, job.shares_gpus)


@contextmanager
def _joined(job: Job, body: Body, on_step: OnStep, ranks: LocalRanks) -> Iterator[Outcome]:
    relay, me = Relay(job), job.own_ranks[0]
    watchdog = Watchdog(job.size, job.timeout, time.monotonic())
    with _alarm_on_sigterm(watchdog, me):
        try:
            with ranks:
                ranks.start(relay.meeting, body)
                fault = (_lead if job.leads else _follow)(job, relay, watchdog, _ticks(job, ranks, watchdog, on_step))
            outcome = _pool(job, relay, ranks.told[me], fault)
        except StoreLostError:
            told = [ranks.told.get(rank, []) for rank in range(job.size)]
            yield Outcome(told, _cut_off(watchdog, me), job.shares_gpus)
            return
        try:
            yield outcome
        finally:
            with suppress(StoreLostError):
                _part(job, relay)


@contextmanager
def _alarm_on_sigterm(watchdog: Watchdog, me: int) -> Iterator[None]:
    """This is how torchrun says that one of its processes is gone. It allows time to find out which.

    The caller's own handler hears of it afterwards, so that it starts no other job.
    """
    heard: list[tuple[int, FrameType | None]] = []

    def alarm(number: int, frame: FrameType | None) -> None:
        heard.append((number, frame))
        watchdog.alarm(watchdog.blame([me], "was told to stop"), time.monotonic())

    before = signal.signal(signal.SIGTERM, alarm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if heard and callable(before):
            before(*heard[0])


def _lead(job: Job, relay: Relay, watchdog: Watchdog, ticks: Iterator[float]) -> Fault | None:
    """Judge every rank, and publish the verdict."""
    for now in ticks:
        relay.put("leader", now)
        for rank, pulse, suspicion in filter(None, relay.get(f"pulse/{rank}" for rank in range(1, job.size))):
            watchdog.hear(rank, pulse, now)
            if suspicion:
                watchdog.alarm(suspicion, now)
        if (fault := watchdog.fault(now)) or watchdog.all_done:
            break
    relay.put("verdict", [fault])
    return fault


def _follow(job: Job, relay: Relay, watchdog: Watchdog, ticks: Iterator[float]) -> Fault | None:
    """Pass our rank's pulses on until there is a verdict, or until the leader is gone."""
    me, last, deadline = job.own_ranks[0], None, time.monotonic() + max(job.timeout, START_SECONDS)
    for now in ticks:
        relay.put(f"pulse/{me}", (me, watchdog.pulses[me], watchdog.suspicion))
        sign, verdict = relay.get(["leader", "verdict"])
        if verdict:
            fault: Fault | None = verdict[0]
            return fault
        if sign != last:
            last, deadline = sign, now + job.timeout
        if watchdog.suspicion:  # A living leader would soon answer this, and torchrun may be about to kill us.
            deadline = min(deadline, now + _PARTING_SECONDS)
        if now > deadline:
            break
    raise StoreLostError


def _cut_off(watchdog: Watchdog, me: int) -> Fault:
    mine = watchdog.pulses[me]
    if mine.state == State.died:
        return watchdog.blame([me], "died", f" ({mine.error})")
    lost = "the job's store" if me == 0 else "rank 0"
    error = f", which failed: {mine.error}" if mine.error else ""
    return Fault([0], mine.step, f"{lost} stopped answering while rank {me} was in {mine.step}{error}")


def _pool(job: Job, relay: Relay, told: list[Any], fault: Fault | None) -> Outcome:
    """What every rank told, for every process."""
    patience = _PARTING_SECONDS if fault else job.timeout
    relay.put(f"told/{job.own_ranks[0]}", (told, job.shares_gpus))
    if job.leads:
        parts = relay.collect((f"told/{rank}" for rank in range(job.size)), patience)
        if not fault and None in parts:
            gone = parts.index(None)
            fault = Fault([gone], "reporting", f"rank {gone} stopped answering before it had reported")
        all_told, shared = zip(*(part or ([], False) for part in parts), strict=True)
        relay.put("outcome", Outcome(list(all_told), fault, any(shared)))
    outcome: Outcome | None = relay.collect(["outcome"], 2 * patience)[0]
    if outcome is None:
        raise StoreLostError
    return outcome


def _part(job: Job, relay: Relay) -> None:
    """Leave together: the others after the leader has reported, and the leader, whose store they use, after them."""
    if job.leads:
        relay.put("reported", True)
        relay.collect((f"left/{rank}" for rank in range(1, job.size)), _PARTING_SECONDS)
    else:
        relay.collect(["reported"], job.timeout)
        relay.put(f"left/{job.own_ranks[0]}", True)
