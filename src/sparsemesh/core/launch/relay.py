"""Under torchrun, each process watches one rank. They pool what they see through the job's store.

Rank 0's process judges. Nothing here uses the process group, which may be what is broken, or a shared file system.
"""

import os
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from sparsemesh.core.launch.job import Job
from sparsemesh.core.launch.meeting import AtHost
from sparsemesh.core.launch.watchdog import START_SECONDS

_POLL_SECONDS = 0.05


class StoreLostError(Exception):
    """The store's machine has gone, or does not answer."""


class Relay:
    """Named values in the job's store. No call takes longer than the job's timeout, even if the network goes dark."""

    def __init__(self, job: Job) -> None:
        """Connect to the store that torchrun's variables name."""
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        patience = timedelta(seconds=max(job.timeout, START_SECONDS))
        try:
            store, rank, _ = next(dist.rendezvous("env://", timeout=patience))
            # The store outlives us, and may have served an earlier command or attempt.
            self.meeting = AtHost(host, port, f"sparsemesh/{store.add(f'sparsemesh/runs/{rank}', 1)}")
        except dist.DistError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"cannot join {host}:{port} ({reason}); check MASTER_ADDR and MASTER_PORT") from None
        self._store: Any = dist.PrefixStore(self.meeting.prefix, store)  # torch's stubs lack half of its methods.
        self._timeout = job.timeout
        self._known: set[str] = set()
        self._lost = False

    def put(self, key: str, value: object) -> None:
        """Set a value."""
        self._bounded(lambda: self._store.set(key, zlib.compress(pickle.dumps(value))))

    def get(self, keys: Iterable[str]) -> list[Any]:
        """The values, with None for those that are not there yet."""
        wanted = list(keys)

        def fetch() -> Any:
            for key in set(wanted) - self._known:
                self._store.append(key, "")  # To read a key that does not exist is to wait for it.
            self._known.update(wanted)
            return self._store.multi_get(wanted)

        return [pickle.loads(zlib.decompress(data)) if data else None for data in self._bounded(fetch)]

    def collect(self, keys: Iterable[str], seconds: float) -> list[Any]:
        """As `get`, once all the values are there or the time is up."""
        values, deadline = dict.fromkeys(keys), time.monotonic() + seconds
        while missing := [key for key, value in values.items() if value is None]:
            values.update(zip(missing, self.get(missing), strict=True))
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return list(values.values())

    def _bounded(self, call: Callable[[], Any]) -> Any:
        answers: SimpleQueue[Any] = SimpleQueue()

        def ask() -> None:
            try:
                answers.put(call())
            except RuntimeError as error:
                answers.put(error)

        if not self._lost:
            threading.Thread(target=ask, daemon=True).start()
            try:
                if not isinstance(answer := answers.get(timeout=self._timeout), RuntimeError):
                    return answer
            except Empty:
                pass
        self._lost = True
        raise StoreLostError
