"""A rank that dies or sticks is named, in time, and nothing is left running: alone and under torchrun."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from faulty_collectives import check_with_mishap, die, is_running, stick

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.run import reports_of
from sparsemesh.checks.collectives.summary import summarize
from sparsemesh.launch import plan_job, run_ranks

ROWS_BEFORE = next(number for number, contract in enumerate(CONTRACTS) if contract.operation == "broadcast")
CONTRACT = CONTRACTS[ROWS_BEFORE].name
# The command itself, but for a mishap that befalls rank 1.
WITH_MISHAP = """
import functools, sys, faulty_collectives as faulty, sparsemesh.cli as cli
cli.check_collectives.watched_check = functools.partial(faulty.check_with_mishap, getattr(faulty, sys.argv.pop(1)), 1)
cli.main()
"""


def pids(folder):
    return [int(text) for path in folder.glob("pid*") if (text := path.read_text())]


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def start(mishap, folder, *arguments, **variables):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", WITH_MISHAP, mishap, "check", "collectives", "--backend", "gloo"]
    return subprocess.Popen(
        [*command, "--output-dir", folder, *arguments],
        env={**os.environ, "PYTHONPATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("mishap", "timeout", "message"),
    [
        (die, 60, f"rank 1 died in {CONTRACT} (Killed)"),
        (stick, 5, f"rank 1 got stuck for 5 s in {CONTRACT}, at faulty"),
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


def test_even_a_frozen_rank_ends_with_its_parent(tmp_path):
    def frozen():
        return len(pids(tmp_path)) == 2 and ") T " in Path(f"/proc/{(tmp_path / 'pid1').read_text()}/stat").read_text()

    with start("freeze", tmp_path, "--ranks", "2") as parent:
        try:
            assert eventually(frozen, 120)
        finally:
            parent.send_signal(signal.SIGKILL)
    assert eventually(lambda: not any(map(is_running, pids(tmp_path))), 5)


def test_every_node_hears_of_a_death_on_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    nodes = [start("die", tmp_path / str(n), "--json", RANK=str(n), GLOO_SOCKET_IFNAME="lo", **job) for n in range(2)]
    outputs = [node.communicate(timeout=180) for node in nodes]
    assert [node.returncode for node in nodes] == [1, 1]
    assert all(f"Error: rank 1 died in {CONTRACT}" in errors for _, errors in outputs), outputs
    found = json.loads(outputs[0][0])
    assert (found["nodes"], found["fault"]["ranks"], outputs[1][0]) == (2, [1], "")
    assert found["counts"]["all_reduce"]["passed"] == 2 * ROWS_BEFORE


def test_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = ["-m", "sparsemesh", "check", "collectives", "--backend", "gloo", "--output-dir", tmp_path, "--json"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([*launcher, *command], env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert (found["passed"], found["ranks"], found["nodes"]) == (True, 2, 1)
    assert found["counts"]["barrier"]["passed"] == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank0.csv", "rank1.csv"]
