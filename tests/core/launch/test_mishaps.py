"""A rank that dies or sticks is named, in time, and nothing is left running: alone and under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from faulty_collectives import check_with_mishap, die, is_running, stick, tell_and_stick

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.summary import summarize
from sparsemesh.core.launch import plan_job, run_ranks
from sparsemesh.core.launch.local import LocalRanks
from sparsemesh.core.launch.meeting import local_meeting
from sparsemesh.tools.collectives.check import reports_of

ROWS_BEFORE = next(number for number, contract in enumerate(CONTRACTS) if contract.operation == "broadcast")
CONTRACT = CONTRACTS[ROWS_BEFORE].name
# The command itself, in the folder that is the first argument, with each of the others as its ranks' body in turn.
COMMAND = """
import sys, faulty_collectives, sparsemesh.cli as cli
from sparsemesh.tools.collectives import commands
for body in sys.argv[2:]:
    commands.watched_check = getattr(faulty_collectives, body)
    arguments = "check collectives --backend gloo --ranks 2 --json --output-dir".split()
    if status := cli.app([*arguments, sys.argv[1]], standalone_mode=False):
        sys.exit(status)
"""


def pids(folder):
    return [int(text) for path in folder.glob("pid*") if (text := path.read_text())]


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def start(folder, *bodies, launcher=()):
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", COMMAND, folder, *bodies],
        env={**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("mishap", "timeout", "message"),
    [
        (die, 60, f"rank 1 died in {CONTRACT} (Killed)"),
        (stick, 4, f"rank 1 got stuck for 4 s in {CONTRACT}, at faulty"),
    ],
)
def test_the_rank_and_the_contract_are_named(mishap, timeout, message, tmp_path):
    with run_ranks(plan_job("gloo", 3, timeout), partial(check_with_mishap, mishap, 1, tmp_path)) as outcome:
        assert time.time() - (tmp_path / "rank1.csv").stat().st_mtime < (timeout if mishap is stick else 0) + 2
    assert outcome.fault.message.startswith(message)
    assert (outcome.fault.ranks, outcome.fault.step) == ([1], CONTRACT)
    assert [is_running(pid) for pid in pids(tmp_path)] == [False] * 3
    assert len((tmp_path / "rank1.csv").read_text().splitlines()) == 1 + ROWS_BEFORE
    reports = reports_of(outcome)
    assert (len(reports[1].rows), summarize(reports).passed) == (ROWS_BEFORE, False)


def test_what_a_rank_told_just_before_it_was_ended_is_kept(tmp_path):
    with local_meeting() as meeting, LocalRanks(plan_job("gloo", 1), None) as ranks:
        ranks.start(meeting, partial(tell_and_stick, tmp_path))
        assert eventually((tmp_path / "told").exists, 120)
    assert ranks.told == {0: ["last words"]}


def test_ranks_of_one_machine_meet_with_no_thread_or_socket_in_their_parent():
    def threads_and_files():
        return set(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    threads, files = threads_and_files()
    with local_meeting() as meeting:
        ours, theirs = (meeting.store(timedelta(seconds=7)) for _ in range(2))
        ours.set("key", "value")
        assert (theirs.get("key"), theirs.timeout.seconds) == (b"value", 7)
        threads_now, files_now = threads_and_files()
        assert threads_now <= threads
        assert files_now <= files
        folder = Path(meeting.path).parent
        assert folder.stat().st_mode & 0o077 == 0
        del ours, theirs
    assert not folder.exists()


def test_even_a_frozen_rank_ends_with_its_parent(tmp_path):
    def frozen():
        return len(pids(tmp_path)) == 2 and ") T " in Path(f"/proc/{(tmp_path / 'pid1').read_text()}/stat").read_text()

    with start(tmp_path, "check_and_freeze") as parent:
        try:
            assert eventually(frozen, 120)
        finally:
            parent.send_signal(signal.SIGKILL)
    assert eventually(lambda: not any(map(is_running, pids(tmp_path))), 5)


def test_under_torchrun_a_check_passes_and_then_every_process_hears_of_a_death(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--no-python"]
    job = start(tmp_path, "check_quickly", "check_and_die", launcher=launcher)
    output, errors = job.communicate(timeout=240)
    assert (job.returncode, errors.count(f"Error: rank 1 died in {CONTRACT}")) == (1, 2), errors
    sound, end = json.JSONDecoder().raw_decode(output)
    assert (sound["passed"], sound["ranks"], sound["nodes"], sound["counts"]["barrier"]["passed"]) == (True, 2, 1, 4)
    cut_short = json.loads(output[end:])
    assert (cut_short["passed"], cut_short["fault"]["ranks"]) == (False, [1])
    assert cut_short["counts"]["all_reduce"]["passed"] == 2 * ROWS_BEFORE
    assert [is_running(pid) for pid in pids(tmp_path)] == [False] * 2
