"""Inside a rank's process: joining the group, running the body, and telling the parent how it goes."""

import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from sparsemesh.core.launch.job import Job
from sparsemesh.core.launch.meeting import Meeting
from sparsemesh.core.launch.watchdog import BEAT_SECONDS, START_SECONDS, Pulse, State


class RankError(Exception):
    """Raised by a body to end the job, with a message that needs no more said."""


class Told(NamedTuple):
    """Something that a body wants kept."""

    item: object


class Rank:
    """What a body is given. The default process group is ready."""

    def __init__(self, pipe: Connection, device: torch.device) -> None:
        """`pipe` leads to the parent."""
        self.device = device
        self._pipe, self._lock, self._pulse = pipe, threading.Lock(), Pulse()

    def begin(self, step: str) -> None:
        """Name what the rank does next. It has the job's timeout until it begins another step."""
        with self._lock:
            self._send(self._pulse._replace(steps=self._pulse.steps + 1, step=step, line=None))

    def tell(self, item: object) -> None:
        """Hand over a result, which must pickle. It is kept even if the rank then dies."""
        with self._lock:
            self._pipe.send(Told(item))

    def _send(self, pulse: Pulse) -> None:
        self._pulse = pulse._replace(beats=pulse.beats + 1)
        self._pipe.send(self._pulse)

    def _end(self, state: State, error: str = "") -> None:
        with self._lock:
            self._send(self._pulse._replace(state=state, error=error))

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            with self._lock:
                self._send(self._pulse._replace(line=_busy_line()))


def _busy_line() -> str | None:
    """The line that the main thread is on, or None if it is waiting for other ranks or for its GPU."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    module = frame.f_globals.get("__name__", "")
    in_our_wait = module.startswith("sparsemesh.") and frame.f_code.co_name == "wait"
    if in_our_wait or module.startswith(("torch.distributed", "torch.cuda")):
        return None
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _join(job: Job, number: int, device: torch.device, meeting: Meeting) -> None:
    torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // job.local_size)))
    if job.gpus:
        torch.cuda.set_device(device)
    # The backend's own timeout must come after the watchdog's, which knows whom to blame.
    patience = timedelta(seconds=2 * job.timeout + START_SECONDS)
    dist.init_process_group(
        job.backend,
        store=meeting.store(patience),
        rank=number,
        world_size=job.size,
        timeout=patience,
        device_id=device if job.gpus else None,
    )


def serve(pipe: Connection, job: Job, number: int, meeting: Meeting, body: Callable[[Rank], object]) -> None:
    """The whole life of rank `number`, until the parent kills it."""
    rank = Rank(pipe, job.device(number))
    rank.begin("joining the group")
    heart = threading.Thread(target=rank._beat, daemon=True)
    heart.start()
    try:
        _join(job, number, rank.device, meeting)
        body(rank)
        rank.begin("leaving the group")
        dist.barrier()
        dist.destroy_process_group()
    except Exception as error:
        text = str(error) if isinstance(error, RankError) else f"{type(error).__name__}: {error}"
        rank._end(State.raised, " ".join(text.split())[:500])
    else:
        rank._end(State.done)
    heart.join()  # To exit would break the others' connections, and their errors would hide the first.
