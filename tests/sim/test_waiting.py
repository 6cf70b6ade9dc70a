"""Ranks that meet by file locks, or by sleeping until a file is there."""

import fcntl
import sys
import threading
import time
from contextlib import contextmanager

import filelock
import pytest
import torch.distributed as dist

from sparsemesh import sim, simulate
from sparsemesh.sim.ranks import waiting


def _run(program):
    return simulate(program, "h100-8", ranks=3).returns


def _by_hand(name):
    @contextmanager
    def lock(path):
        with open(path, "a") as file:
            getattr(fcntl, name)(file, fcntl.LOCK_EX)
            yield

    return lock


LOCKS = {"FileLock": filelock.FileLock, "flock": _by_hand("flock"), "lockf": _by_hand("lockf")}


@pytest.mark.parametrize("lock", [*LOCKS.values(), filelock.SoftFileLock], ids=[*LOCKS, "SoftFileLock"])
def test_ranks_that_sleep_under_a_lock_take_turns(lock, tmp_path):
    def program():
        with lock(tmp_path / "lock"):
            time.sleep(3)
            return time.perf_counter()

    assert sorted(_run(program)) == pytest.approx([3, 6, 9], rel=0.05)


@pytest.mark.parametrize("lock", LOCKS.values(), ids=LOCKS)
def test_a_collective_under_a_lock_is_a_deadlock(lock, tmp_path):
    def program():
        with lock(tmp_path / "lock"):
            dist.barrier()

    with pytest.raises(sim.DeadlockError, match=r"rank 1 waits for rank 0 in a file lock\n +at .*test_waiting.py"):
        _run(program)


def test_a_lock_that_is_held_outside_is_really_waited_for(tmp_path):
    def program():
        with filelock.FileLock(tmp_path / "lock", timeout=10):
            return outside.closed

    with open(tmp_path / "lock", "w") as outside:
        fcntl.flock(outside, fcntl.LOCK_EX)
        (timer := threading.Timer(0.4, outside.close)).start()
        assert _run(program) == [True] * 3
    timer.join()


@pytest.mark.parametrize("is_written", [True, False])
def test_polling_for_a_file_ends(is_written, tmp_path, monkeypatch):
    def program():
        if dist.get_rank() == 0:
            time.sleep(100)
            return is_written and (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(1)
        return time.perf_counter()

    monkeypatch.setattr(waiting, "_PATIENCE", 0.2)
    if is_written:
        assert _run(program)[1:] == pytest.approx([100, 100], abs=1)
    else:
        with pytest.raises(sim.DeadlockError, match=r"a loop that only sleeps\n.*`time.sleep\(1\)`"):
            _run(program)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux locks a part of an open file")
def test_only_ranks_whose_bytes_overlap_wait(tmp_path):
    def program():
        with open(tmp_path / "lock", "a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX, 2, [0, 2, 1][dist.get_rank()])
            time.sleep(3)
            return time.perf_counter()

    assert _run(program) == pytest.approx([3, 3, 6], rel=0.05)
