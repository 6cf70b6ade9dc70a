"""`sparsemesh simulate SCRIPT`, with its trace and its picture."""

import json
import sys
from collections import defaultdict
from itertools import combinations, pairwise

import pytest
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.sim import load_topology
from sparsemesh.sim.report.layout import lay_out

SCRIPT = """
import os, sys
import torch, torch.distributed as dist
import beside

if __name__ == "__main__":
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    beside.rank = rank = dist.get_rank()
    x = torch.ones(1000, device="cuda")
    dist.all_reduce(x)
    ops = [dist.P2POp(dist.isend, x, (rank + 1) % 16), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 16)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    if rank == 3:
        print("rank", beside.rank, "has", x[0].item(), sys.argv[1:])
    dist.destroy_process_group()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("rank = None")
    return lambda words: CliRunner().invoke(app, ["simulate", *words.split()])


def test_a_torchrun_script_runs_as_it_is(run, tmp_path):
    result = run("train.py --topology h100-2x8 --trace t.json --plot p.png -- --json 7")
    assert "rank 3 has 16.0 ['--json', '7']" in result.stdout
    assert all(words in result.stdout for words in ("predicted", "exposed communication", "InfiniBand", "peak memory"))
    assert "beside" not in sys.modules
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    tracks = defaultdict(list)
    for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    assert len({pid for pid, _ in tracks}) == 16
    assert sum(event["name"] == "send" for track in tracks.values() for event in track) == 16
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for track in tracks.values() for a, b in pairwise(track))


def test_json_is_all_that_is_printed(run):
    result = run("--json --shapes-only --topology h100-2x8 train.py")
    summary = json.loads(result.stdout)
    assert (summary["format"], summary["ranks"], summary["ops"]["all_reduce"]["bytes"]) == (1, 16, 4000)
    assert "has nan" in result.stderr


@pytest.mark.parametrize(
    "later",
    ["atexit.register(save)", "threading.Thread(target=save).start()", "ThreadPoolExecutor().submit(save)"],
)
@pytest.mark.parametrize(("option", "left"), [("", "new"), ("--shapes-only", "weights")])
def test_what_a_script_leaves_for_its_exit_is_part_of_the_run(run, tmp_path, later, option, left):
    (tmp_path / "old").write_text("weights")
    (tmp_path / "late.py").write_text(f"""
import atexit, contextlib, pathlib, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

def save():
    time.sleep(0.1)
    with contextlib.suppress(PermissionError):
        pathlib.Path("old").write_text("new")
    pathlib.Path("saved").touch()

{later}
sys.exit()
""")
    assert run(f"late.py --topology h100-8 --ranks 1 {option}").exit_code == 0
    assert ((tmp_path / "saved").exists(), (tmp_path / "old").read_text()) == (True, left)


def test_a_failure_of_the_program_is_status_one(run):
    result = run("train.py --topology h100-8")
    assert (result.exit_code, "train.py:" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("none.py --topology h100-8", "cannot read none.py"),
        ("train.py --topology h200-8", "neither a file nor built in"),
        ("train.py --topology h100-8 --steps 3", "put the script's own options after --"),
        ("train.py --topology h100-8 --routing skewed", "needs --shapes-only"),
        ("train.py --topology h100-8 --shapes-only --routing 1;2", "routing must be"),
        ("train.py --topology h100-8 --trace train.py", "another of this command's files"),
        ("train.py --topology h100-8 --plot p.txt", "must end in .png"),
        ("pln --model tiny --topology h100-8", "neither a script nor one of simulate's commands"),
        ("show train.py", "train.py"),
    ],
)
def test_a_mistake_is_status_two(run, words, message):
    result = run(words)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_what_show_prints_is_a_topology(run, tmp_path):
    (tmp_path / "ours.yaml").write_text(run("show b200-4x8").stdout)
    assert load_topology("ours.yaml").devices == 32


@pytest.mark.parametrize("name", ["h100-8", "h100-5x8", "cube-3x4x4"])
def test_no_two_things_are_drawn_in_one_place(name):
    machine = load_topology(name)
    points = lay_out(machine, machine.devices)
    assert set(range(machine.devices)) <= points.keys()
    assert min(abs(a - b) for a, b in combinations(points.values(), 2)) > 1


def test_the_simulator_keeps_the_collectives_contracts(tmp_path):
    command = ["check", "collectives", "--backend", "sim", "--ranks", "3", "--output-dir", str(tmp_path), "--json"]
    found = json.loads(CliRunner().invoke(app, command).stdout)
    assert (found["passed"], found["backend"], len(list(tmp_path.glob("rank*.csv")))) == (True, "sim", 3)
    assert all(each["status"] == "unsupported" and "strided" in each["contract"] for each in found["notices"])
