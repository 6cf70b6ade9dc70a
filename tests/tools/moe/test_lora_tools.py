"""LoRA in `bench moe`, `bench model` and `tune`."""

import json
import sys

import pytest
import torch
from moe_cases import make_case
from tables import H100, row, shape, write
from typer.testing import CliRunner

from sparsemesh import fused_moe
from sparsemesh.cli import app
from sparsemesh.moe.backends.triton import steps
from sparsemesh.moe.menu import BACKWARD
from sparsemesh.tools.bench import timing
from sparsemesh.tools.moe.cases import MATRICES
from sparsemesh.tools.moe.lora import peers
from sparsemesh.tools.moe.lora.report import lora_tables
from sparsemesh.tools.moe.workloads import LORA_WORKLOADS, Workload
from sparsemesh.tools.tune.search import Search
from sparsemesh.tuning.lookup import Op, forget

LAYER = "bench moe --lora 8 --workload toy --eager --json"
MODEL = "bench model --lora 4 --model qwen3-tiny --layers 1 --seq-len 16 --json"


@pytest.fixture
def bench(monkeypatch, plain_cpu):
    monkeypatch.setitem(LORA_WORKLOADS, "toy", Workload(128, 64, 48, 4, 2))
    monkeypatch.setattr(timing, "TURN_MS", 1)
    return lambda command: CliRunner().invoke(app, command)


def records_of(result):
    (workload,) = json.loads(result.stdout)["workloads"].values()
    return workload["implementations"]


def test_each_peer_gets_its_layout_and_one_that_fails_costs_only_its_row(bench, monkeypatch):
    seen = set()

    def spy(*given, lora):
        seen.add((lora.down_a.dtype, lora.down_a.stride(), lora.down_b.stride(), given[-1].requires_grad))
        return peers.merged(*given, lora=lora)

    good = peers.Peer(lambda *_: spy, "torch", (0, 2, 1), (1, 0, 2))
    made = {
        "good": good,
        "missing": good._replace(package="no_such_package"),
        "broken": good._replace(load=lambda *_: 1 / 0),
        "unscaled": good._replace(load=lambda *_: lambda *given, lora: spy(*given, lora=lora._replace(scale=1))),
    }
    for name, peer in made.items():
        monkeypatch.setitem(peers.PEERS, name, peer)
    result = bench(LAYER + "".join(f" --peer {name}" for name in made))
    assert result.exit_code == 0, result.output
    records = records_of(result)
    assert [records[name]["status"] for name in made] == ["ok", "absent", "failed", "wrong"]
    timed = [name for name, record in records.items() if "forward_backward" in record]
    assert timed == ["no LoRA", "sparsemesh", "bf16 factors", "merged", "good"]
    assert seen == {(torch.bfloat16, (48 * 8, 1, 8), (8, 4 * 8, 1), False)}
    assert list(records["no LoRA"]["error_ratios"]) == ["out", "x", "weights"]
    assert records["no LoRA"]["kept_bytes"] < records["sparsemesh"]["kept_bytes"] < records["merged"]["kept_bytes"]


@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "sparsemesh"), (torch.bfloat16, "bf16 factors")])
def test_a_wrong_answer_of_ours_is_not_timed_and_fails_the_command(bench, monkeypatch, dtype, name):
    def careless(*given, lora=None):
        return fused_moe(*given, lora=lora._replace(scale=1) if lora and lora.down_a.dtype == dtype else lora)

    monkeypatch.setattr("sparsemesh.tools.moe.lora.bench.fused_moe", careless)
    monkeypatch.setitem(peers.PEERS, "missing", peers.PEERS["axolotl"]._replace(package="no_such_package"))
    result = bench(f"{LAYER} --peer missing")
    assert (result.exit_code, "wrong on toy" in result.stderr) == (1, True)
    assert [each for each, record in records_of(result).items() if record["status"] == "wrong"] == [name]


def test_the_ratios_take_each_rows_best_peer_and_each_ranks_mean():
    def run(rank, **peers_ms):
        times = {"no LoRA": 1, "sparsemesh": 2, "merged": 5, **peers_ms}
        records = {
            name: {"forward_backward": {"ms": ms, "spread": 0}, "kept_bytes": 4 + ms} for name, ms in times.items()
        }
        return {"shape": {"rank": rank}, "implementations": records}

    runs = {"a": run(16, unsloth=2, axolotl=9), "b": run(16, unsloth=9, axolotl=8), "c": run(64, unsloth=1, axolotl=1)}
    heading, *_, means = lora_tables({"workloads": runs})[1].rows
    assert heading[1:] == ["ours / no LoRA", "kept, ours / no LoRA", "merged / ours", "best peer / ours"]
    assert means == ["rank 16, geometric mean", "2.00", "1.20", "2.50", "2.00"]


def test_a_peer_is_imported_without_its_init(tmp_path, monkeypatch):
    (tmp_path / "toy_peer" / "inner").mkdir(parents=True)
    for name, text in {"__init__": "1 / 0", "inner/__init__": "1 / 0", "inner/kernel": "ANSWER = 42"}.items():
        (tmp_path / "toy_peer" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    peers.skip_init("toy_peer", "inner")
    assert peers.import_module("toy_peer.inner.kernel").ANSWER == 42
    assert peers.PEERS["axolotl"]._replace(package="toy_peer").is_installed
    for name in ("toy_peer", "toy_peer.inner", "toy_peer.inner.kernel"):
        del sys.modules[name]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{LAYER} --lora 257", "--lora"),
        (f"{LAYER} --peer liger", "--peer must be one of unsloth"),
        (f"{LAYER} --workload decode", "--workload must be one of"),
        (f"{MODEL} --layers 3", "--layers must be at most 2"),
    ],
)
def test_a_mistake_is_named(bench, command, message):
    result = bench(command)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_without_rows_of_its_own_lora_takes_the_ordinary_ones(tuning_dir):
    ordinary = shape(16 * 100)
    adapted, before = ordinary._replace(frozen_rank=16), BACKWARD.choose(ordinary, H100)
    assert (BACKWARD.choose(adapted, H100), bool(before.row)) == (before, True)
    write(tuning_dir, row(adapted, "64x128"), row(adapted._replace(frozen_rank=128), "hopper-128"), op=BACKWARD)
    forget()
    assert [BACKWARD.choose(adapted._replace(frozen_rank=r), H100).name for r in (8, 64)] == ["64x128", "hopper-128"]
    assert BACKWARD.choose(ordinary, H100) == before
    assert BACKWARD.choose(adapted._replace(rows=16), H100) == BACKWARD.choose(shape(16), H100)


def test_only_backward_on_frozen_matrices_has_the_rank_in_its_key(monkeypatch):
    keys, case = [], make_case(4, 32, 32, 2, ranks=(4, 8))
    run = Op.run
    monkeypatch.setattr(Op, "run", lambda op, launch, key, *a, **k: keys.append(key) or run(op, launch, key, *a, **k))
    for frozen in (MATRICES, ("gate_up",)):
        case.run(frozen=frozen)
    assert [key.frozen_rank for key in keys] == [0, 8, 0, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="its job runs in the interpreter")
def test_tune_takes_lora_in_backward_alone_and_times_no_weight_gradient(monkeypatch):
    jobs = []
    monkeypatch.setattr(Search, "run", lambda search, given: jobs.extend(given))
    result = CliRunner().invoke(app, "tune --shape 32,32,2,2 --tokens 1 --lora 64 --lora 8 --lora 8")
    assert result.exit_code == 0, result.stderr
    keys = [(job.backward, job.shapes[0].frozen_rank, job.probe.problem.is_frozen) for job in jobs]
    assert keys == [(False, 0, False), (True, 64, True), (True, 8, True)]
    called = []
    for step in ("weight_gradient", "factor_gradient"):
        monkeypatch.setattr(steps.TritonBackend, step, lambda *_, step=step: called.append(step))
    jobs[-1].launches(jobs[-1].shapes[0], torch.device("cpu"))["even"][0](BACKWARD.configs["16x128"])
    assert called == ["factor_gradient"] * 4
