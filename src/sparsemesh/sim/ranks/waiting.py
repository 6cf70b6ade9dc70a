"""Sleeping, and waiting for a file lock. A rank that kept its turn meanwhile would hold up the one that it awaits."""

import errno
import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import Rank, this_rank
from sparsemesh.sim.source import Line, calling_line, is_program

_PATIENCE = 20.0
"""The real seconds for which a program may do nothing but sleep, before it is taken to wait for ever."""
_LIBRARY_PATIENCE = 600.0
"""A library may be waiting for a download. This is when NCCL would give up."""
_GRACE = 2.0
"""Unless it waits for a lock, a library sleeps this long before it loses its turn, as it may hold a thread's lock."""
_RETRY = 1e-3
_WHOLE = range(2**63 - 1)
_monotonic, _sleep = time.monotonic, time.sleep


@dataclass
class _Idling:
    """A rank's sleeps on one line, with no op between them."""

    line: Line
    ops: int
    sleeps: int = 0
    seconds: float = 0
    stalled_at: float | None = None
    """The real time since which no other rank could go on either."""


def let_ranks_wait(patches: Patches) -> None:
    """A program sleeps on the simulated clock, and a library on the real one."""
    waits = _Waits()
    patches.function([time], "sleep", partial(waits.sleep_in_library, _GRACE))
    patches.function([time], "sleep", partial(waits.sleep_in_library, 0), lambda file: "filelock" in file.split(os.sep))
    patches.function([time], "sleep", waits.sleep, is_program)
    patches.function([fcntl], "lockf", partial(_lock_bytes, waits, fcntl.flock))
    patches.function([fcntl], "flock", partial(waits.lock, fcntl.flock))


def _lock_bytes(
    waits: "_Waits", flock: Callable[..., None], file: Any, operation: int, length: int = 0, start: int = 0,
    whence: int = os.SEEK_SET,
) -> None:  # fmt: skip
    """`lockf`'s locks belong to the process, and so would keep no rank out. These belong to the open file."""
    descriptor = file if isinstance(file, int) else file.fileno()
    if whence != os.SEEK_SET:
        start += os.lseek(descriptor, 0, os.SEEK_CUR) if whence == os.SEEK_CUR else os.fstat(descriptor).st_size
    span = range(*sorted((start, start + length))) if length else _WHOLE[start:]

    def lock(file: Any, operation: int) -> None:
        if sys.platform == "linux":
            kinds = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}
            request = struct.pack("hhqqi0q", kinds[operation & ~fcntl.LOCK_NB], os.SEEK_SET, start, length, 0)
            fcntl.fcntl(file, fcntl.F_OFD_SETLK if operation & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW, request)
        elif span == _WHOLE:
            flock(file, operation)
        else:
            raise NotImplementedError("simulated ranks can lock a part of a file only on Linux; lock all of it")

    waits.lock(lock, file, operation, span)


def _without(span: range, taken: range) -> list[range]:
    parts = range(span.start, min(span.stop, taken.start)), range(max(span.start, taken.stop), span.stop)
    return [part for part in parts if part]


class _Waits:
    def __init__(self) -> None:
        self._idling: dict[Rank, _Idling] = {}
        self._holders: dict[tuple[int, int], list[tuple[Rank, range]]] = {}
        self._wanted: dict[Rank, tuple[tuple[int, int], range]] = {}
        """The lock that a rank has just failed to get."""

    def sleep(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError("sleep length must be non-negative")
        rank = this_rank()
        self._end_if_stalled(rank, self._idle(rank, seconds), _PATIENCE)
        _pass_time(rank, seconds)

    def sleep_in_library(self, grace: float, seconds: float) -> None:
        rank = this_rank()
        if self._rivals(rank):
            return self.sleep(seconds)
        rank.check_stop()
        idling = self._idle(rank, seconds)
        if idling.sleeps == 1 or idling.seconds <= grace:
            return _sleep(seconds)
        if self._end_if_stalled(rank, idling, _LIBRARY_PATIENCE):
            _sleep(seconds)
        if not all(other.is_finished or other is rank for other in rank.job.ranks):
            _pass_time(rank, seconds)

    def lock(self, flock: Callable[..., None], file: Any, operation: int, span: range = _WHOLE) -> None:
        rank, status = this_rank(), os.fstat(file if isinstance(file, int) else file.fileno())
        holders = self._holders.setdefault(key := (status.st_dev, status.st_ino), [])
        while True:
            try:
                flock(file, operation | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
                self._wanted[rank] = key, span
                if operation & fcntl.LOCK_NB:
                    raise
            if not self._rivals(rank):  # Another process has it.
                flock(file, operation)
                break
            self.sleep(_RETRY + 0.03 * self._idle(rank, 0).seconds)
        self._wanted.pop(rank, None)
        self._idling.pop(rank, None)
        holders[:] = [  # If it has the bytes to itself, the others have let go, if only by closing their files.
            (holder, part)
            for holder, held in holders
            for part in (_without(held, span) if holder is rank or operation & fcntl.LOCK_EX else [held])
        ]
        if not operation & fcntl.LOCK_UN:
            holders.append((rank, span))

    def _rivals(self, rank: Rank) -> list[Rank]:
        if rank not in self._wanted:
            return []
        key, span = self._wanted[rank]
        overlapping = (holder for holder, held in self._holders[key] if _without(held, span) != [held])
        return [holder for holder in dict.fromkeys(overlapping) if holder is not rank]

    def _idle(self, rank: Rank, seconds: float) -> _Idling:
        line, idling = calling_line(), self._idling.get(rank)
        if idling is None or (idling.line, idling.ops) != (line, rank.ops):
            idling = self._idling[rank] = _Idling(line, rank.ops)
        idling.sleeps += 1
        idling.seconds += seconds
        return idling

    def _is_polling(self, rank: Rank) -> bool:
        idling = self._idling.get(rank)
        is_there = idling and idling.ops == rank.ops and (rank.waiting is None or rank.waiting.line == idling.line)
        return bool(is_there and idling and idling.sleeps > 1)

    def _end_if_stalled(self, rank: Rank, idling: _Idling, patience: float) -> bool:
        """Whether only the world outside can end a rank's wait. Once that is hopeless, it blocks for good."""
        others = (other for other in rank.job.ranks if other is not rank)
        if idling.sleeps == 1 or any(other.can_go_on and not self._is_polling(other) for other in others):
            idling.stalled_at = None
            return False
        rivals = self._rivals(rank)
        is_hopeless = idling.stalled_at is not None and rivals and not any(each.can_go_on for each in rivals)
        idling.stalled_at = idling.stalled_at or _monotonic()
        if is_hopeless or _monotonic() - idling.stalled_at > patience:
            awaited = rivals or [other for other in rank.job.ranks if other is not rank]
            while True:
                rank.block("a file lock" if rivals else "a loop that only sleeps", lambda: awaited)
        return True


def _pass_time(rank: Rank, seconds: float) -> None:
    rank.stream.advance(seconds)
    rank.host_waits(rank.stream.tail)
    rank.catch_up()
