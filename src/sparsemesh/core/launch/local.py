"""The ranks that this process starts, and what it hears from them."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from sparsemesh.core import children
from sparsemesh.core.launch.job import Job
from sparsemesh.core.launch.meeting import Meeting
from sparsemesh.core.launch.rank import Rank, Told, serve
from sparsemesh.core.launch.watchdog import State, Watchdog

# A process that is stuck inside a GPU's driver cannot be killed, and must not hold up the report.
_DYING_SECONDS = 10


class LocalRanks(AbstractContextManager["LocalRanks"]):
    """A process for each of our own ranks. Leaving the `with` block kills them."""

    def __init__(self, job: Job, on_told: Callable[[int, Any], object] | None) -> None:
        """`on_told` is given the rank and the item whenever one is told."""
        self.told: dict[int, list[Any]] = {rank: [] for rank in job.own_ranks}
        self._job, self._on_told = job, on_told
        self._living: dict[Connection, tuple[int, BaseProcess]] = {}

    def __exit__(self, *_: object) -> None:
        for _rank, process in self._living.values():
            children.kill(process)
        deadline = time.monotonic() + _DYING_SECONDS
        for pipe, (rank, process) in self._living.items():
            process.join(max(0, deadline - time.monotonic()))
            with pipe, suppress(EOFError, OSError):
                while process.exitcode is not None and pipe.poll():  # What it told since we last listened.
                    if isinstance(message := pipe.recv(), Told):
                        self._keep(rank, message)

    def start(self, meeting: Meeting, body: Callable[[Rank], object]) -> None:
        """Start every rank on the body."""
        for rank in self._job.own_ranks:
            environment = {**os.environ, **self._job.environment(rank)}
            process, pipe = children.start(serve, environment, self._job, rank, meeting, body)
            self._living[pipe] = rank, process

    def listen(self, watchdog: Watchdog, seconds: float) -> None:
        """For that long, pass on what the ranks say, and their deaths."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for pipe in wait(list(self._living), left):
                assert isinstance(pipe, Connection)
                self._receive(pipe, watchdog)

    def _receive(self, pipe: Connection, watchdog: Watchdog) -> None:
        rank, process = self._living[pipe]
        try:
            message = pipe.recv()
        except (EOFError, OSError):
            process.join(1)
            children.kill(process)
            del self._living[pipe]
            pipe.close()
            cause = "its pipe closed" if process.exitcode is None else children.cause_of_death(process.exitcode)
            message = watchdog.pulses[rank]._replace(state=State.died, error=cause)
        if isinstance(message, Told):
            self._keep(rank, message)
        else:
            watchdog.hear(rank, message, time.monotonic())

    def _keep(self, rank: int, message: Told) -> None:
        self.told[rank].append(message.item)
        if self._on_told:
            self._on_told(rank, message.item)
