"""A process for work that may crash, hang, or leave the GPU unusable, so that the caller lives to say so."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import LifoQueue
from typing import Any, TypeVar

import torch

from sparsemesh.core import children
from sparsemesh.core.devices import host_memory

Result = TypeVar("Result")

_START_SECONDS = 300
# A worker is mostly torch's pages, which all share, and up to about this much of its own.
_BYTES_A_WORKER = 2**30
# multiprocessing polls all its children whenever one starts, and only one thread can read a child's exit status.
_CHILDREN = threading.Lock()


class WorkError(Exception):
    """A call that raised, crashed or hung. The message says which."""


class NoMemoryError(WorkError):
    """A call that ran out of GPU memory, which says more about the sizes than about the code."""


class HungError(WorkError):
    """A call that passed its time limit."""


class UnsuitedError(WorkError):
    """Raised by a call that this GPU cannot run, through no fault of the code. The worker lives on."""


class Worker(AbstractContextManager["Worker"]):
    """Runs calls one at a time in a child process. After any failure the next call gets a fresh one."""

    def __init__(self, seconds: float, device: torch.device, interpret: bool, **variables: str) -> None:
        """Each call may take `seconds`. Kernels launch on `device`, or run in Triton's interpreter."""
        self._seconds, self._device = seconds, device
        self._environment = {**os.environ, **variables, "TRITON_INTERPRET": str(int(interpret))}
        self._child: tuple[BaseProcess, Connection] | None = None
        self._abandoned = False

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)`, all of which must pickle. Raise WorkError unless it returns in time."""
        pipe = self._child[1] if self._child else self._start()
        with suppress(ConnectionError):  # If it has died, waiting for the answer finds out how.
            pipe.send((function, arguments))
        result: Result = self._answer(pipe, self._seconds)
        return result

    def close(self) -> int | None:
        """End the process, and any compiler that it started. Return its exit status."""
        if self._child is None:
            return None
        (process, pipe), self._child = self._child, None
        with _CHILDREN:
            children.kill(process)
            process.join()
        pipe.close()
        return process.exitcode

    def abandon(self) -> None:
        """From another thread: make the call in progress fail at once, and any later one."""
        with _CHILDREN:
            self._abandoned = True
            if child := self._child:
                children.kill(child[0])

    def _start(self) -> Connection:
        with _CHILDREN:
            if self._abandoned:
                raise WorkError("abandoned")
            self._child = _, pipe = children.start(_serve, self._environment, self._device)
        self._answer(pipe, _START_SECONDS)
        return pipe

    def _answer(self, pipe: Connection, seconds: float) -> Any:
        try:
            answer = pipe.recv() if pipe.poll(seconds) else HungError(f"hung: no answer in {seconds:g} s")
        except (EOFError, ConnectionError):
            answer = WorkError(f"crashed: {children.cause_of_death(self.close() or 0)}")
        if isinstance(answer, WorkError):
            if not isinstance(answer, UnsuitedError):
                self.close()
            raise answer
        return answer


def usable_cores() -> int:
    """How many workers this machine can keep busy."""
    return max(1, min(len(os.sched_getaffinity(0)), host_memory() // _BYTES_A_WORKER))


def call_all(
    workers: Sequence[Worker], calls: Sequence[Callable[[], Result]]
) -> Iterator[tuple[int, Result | WorkError]]:
    """Start the calls in order, and yield each one's number with its result or failure as it ends. Closes `workers`."""
    idle: LifoQueue[Worker] = LifoQueue()
    for worker in workers:
        idle.put(worker)

    def call(number: int) -> tuple[int, Result | WorkError]:
        worker = idle.get()
        try:
            return number, worker.call(calls[number])
        except WorkError as error:
            return number, error
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for future in as_completed([threads.submit(call, number) for number in range(len(calls))]):
            yield future.result()
    finally:
        for worker in workers:
            worker.abandon()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


_held: dict[object, Any] = {}


def hold(make: Callable[..., Result], *arguments: object) -> Result:
    """Inside a worker: `make(*arguments)`, kept from call to call. The last thing held is freed before it is made."""
    if (make, arguments) not in _held:
        _held.clear()
        torch.cuda.empty_cache()
        _held[make, arguments] = make(*arguments)
    result: Result = _held[make, arguments]
    return result


def _use(device: torch.device) -> None:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def _serve(pipe: Connection, device: torch.device) -> None:
    answer: object
    function, arguments = _use, (device,)
    while True:
        try:
            answer = function(*arguments)
        except UnsuitedError as error:
            answer = error
        except torch.OutOfMemoryError:
            answer = NoMemoryError("out of GPU memory")
        except Exception as error:
            answer = WorkError(f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}")
        try:
            pipe.send(answer)
            function, arguments = pipe.recv()
        except (EOFError, ConnectionError):
            return
