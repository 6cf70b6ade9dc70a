"""The tuner on an op that it was not written for, with real processes."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import toy_op
from toy_op import CPU, Length, ToyJob

from sparsemesh.core.devices import INTERPRETER
from sparsemesh.tools.tune import turns
from sparsemesh.tools.tune.search import Search
from sparsemesh.tuning.table import TableError

GOOD = ("quick-start", "steady")


def tune(folder, job, seconds=20, device=CPU, **options):
    search = Search(folder, device, seconds, lambda *_: None, **options)
    search.run([job])
    return search


def read(folder):
    return ToyJob(GOOD).op.table_file(folder, INTERPRETER).read()


def winners(folder, multi_rank=False):
    return {row["shape"]["length"]: row["config"] for row in read(folder).rows(multi_rank)}


def test_each_shape_gets_its_fastest_and_lookup_finds_it(tuning_dir):
    job = ToyJob(GOOD, (1, 16))
    tune(tuning_dir, job)
    assert winners(tuning_dir) == {1: "quick-start", 16: "steady"}
    row = read(tuning_dir).rows()[1]
    assert 40 <= row["ms"]["any"] < 160
    assert (row["machine"]["card"], row["machine"]["torch"]) == (INTERPRETER.name, torch.__version__)
    assert [job.op.choose(Length(length), INTERPRETER).name for length in (3, 5)] == ["quick-start", "steady"]


@pytest.mark.parametrize(("cool", "wanted", "wanted_calls"), [(1, 1.2, 40), (0.01, 0.01, 5)], ids=["heavy", "light"])
def test_a_heavy_call_is_timed_at_the_power_limit(cool, wanted, wanted_calls, monkeypatch):
    made = []

    def throttled_after_10_ms(work, calls, flush):
        for _ in range(calls):
            made.append(cool if sum(made) < 10 else 1.2 * cool)
        return made[-calls:]

    monkeypatch.setattr(turns, "time_calls", throttled_after_10_ms)
    assert turns.take_turn(ToyJob(GOOD), Length(1), "steady", CPU) == {"any": wanted}
    assert len(made) == wanted_calls


def test_a_bad_candidate_is_recorded_and_skipped(tmp_path):
    vices = ("wrong", "raises", "crashes", "hangs")
    tune(tmp_path, ToyJob((*vices, "steady")), seconds=5)
    assert winners(tmp_path) == {1: "steady"}
    assert {skip["config"]: skip["reason"] for skip in read(tmp_path).skipped} == {
        "wrong": "wrong: inaccurate: on purpose",
        "raises": "raised RuntimeError: no such luck",
        "crashes": "crashed: Killed",
        "hangs": "hung: no answer in 5 s",
    }


def test_a_config_found_wrong_is_avoided_until_it_is_cleared(tuning_dir, monkeypatch):
    job = ToyJob(GOOD)
    tune(tuning_dir, job)
    monkeypatch.setenv("TOY_WRONG", "quick-start")
    tune(tuning_dir, ToyJob(GOOD, (64,)))
    with pytest.warns(RuntimeWarning, match="'quick-start' was wrong on this GPU"):
        assert job.op.choose(Length(1), INTERPRETER).name == "steady"
    monkeypatch.delenv("TOY_WRONG")
    tune(tuning_dir, job, again=True)
    assert (read(tuning_dir).skipped, job.op.choose(Length(1), INTERPRETER).name) == ([], "quick-start")


@pytest.mark.gpu
def test_a_fault_on_the_gpu_costs_only_its_candidate(tmp_path):
    search = tune(tmp_path, ToyJob(("asserts-on-device", "spins-on-device", *GOOD)), 5, torch.device("cuda", 0))
    reasons = {skip.config: skip.reason for skip in search.skipped}
    assert "device-side assert" in reasons["asserts-on-device"]
    assert reasons["spins-on-device"].startswith("hung")
    assert [found.config for found in search.tuned] == ["quick-start"], (reasons, search.tuned[0].status)


def test_running_out_of_memory_costs_a_config_only_that_shape(tmp_path):
    assert tune(tmp_path, ToyJob(("too-big", "steady"), (2, 1))).skipped == []
    assert "ran out of GPU memory" in tune(tmp_path, ToyJob(("too-big",), (3,))).tuned[0].status
    assert winners(tmp_path) == {2: "steady", 1: "too-big"}


def test_another_problem_of_the_same_shape_gets_a_row_of_its_own_which_wins(tuning_dir):
    tune(tuning_dir, ToyJob(("steady",)))
    tune(tuning_dir, job := ToyJob(GOOD, title="other toys"))
    assert [row["config"] for row in read(tuning_dir).rows()] == ["steady", "quick-start"]
    assert job.op.choose(Length(1), INTERPRETER).name == "quick-start"


def test_rows_are_kept_unless_asked_again_and_multi_rank_rows_stay_apart(tmp_path):
    tune(tmp_path, ToyJob(("steady",), (1, 2)))
    assert [found.status for found in tune(tmp_path, ToyJob(GOOD)).tuned] == ["kept"]
    tune(tmp_path, ToyJob(GOOD, multi_rank=True))
    assert (winners(tmp_path), winners(tmp_path, True)) == ({1: "steady", 2: "steady"}, {1: "quick-start"})
    tune(tmp_path, ToyJob(GOOD), again=True)
    assert winners(tmp_path) == {1: "quick-start", 2: "steady"}


def test_a_damaged_table_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "toy-interpreter.json").write_text('{"format": 1, "op')
    with pytest.raises(TableError, match=str(path)):
        tune(tmp_path, ToyJob(GOOD))
    assert path.read_text() == '{"format": 1, "op'


def _descendants(pid):
    children = [int(c) for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()]
    return [found for child in children for found in (child, *_descendants(child))]


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_after_a_kill_no_process_stays_and_the_next_run_goes_on(tmp_path):
    with subprocess.Popen([sys.executable, toy_op.__file__, tmp_path, "quick-start", "1,10000"]) as process:
        _wait_for(lambda: winners(tmp_path))
        family = _descendants(process.pid)
        process.kill()
    assert family
    _wait_for(lambda: not any(map(_is_running, family)))
    assert [found.status for found in tune(tmp_path, ToyJob(GOOD, (1, 2))).tuned] == ["kept", "tuned"]


def test_under_torchrun_the_slowest_rank_decides_and_one_rank_writes(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [toy_op.__file__, tmp_path / "{rank}", "lopsided,crashes-on-rank-one,steady", "1"]
    result = subprocess.run([*launcher, "--nproc-per-node=2", *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    assert list(map(json.loads, result.stdout.splitlines())) == [[["steady", "tuned"], ["steady", "kept"]]] * 2
    assert [folder.name for folder in tmp_path.iterdir()] == ["0"]
    table = read(tmp_path / "0")
    assert [(row["config"], row["machine"]["ranks"]) for row in table.rows()] == [("steady", 2)]
    assert [skip["config"] for skip in table.skipped] == ["crashes-on-rank-one"]
