"""The harness, on a workload small enough for a CPU."""

import json
import time

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh import fused_moe
from sparsemesh.cli import app
from sparsemesh.tools.bench import timing
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.moe import peers
from sparsemesh.tools.moe.report import moe_tables
from sparsemesh.tools.moe.workloads import TRAINING_SET, WORKLOADS, Workload

pytestmark = pytest.mark.usefixtures("plain_cpu")
COMMAND = ["bench", "moe", "--workload", "toy", "--peer", "grouped_mm", "--eager"]


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "toy", Workload(128, 64, 32, 4, 2))
    monkeypatch.setattr(timing, "TURN_MS", 1)


def test_variants_take_turns_and_each_gets_its_time(monkeypatch):
    monkeypatch.setattr(timing, "TURN_MS", 40)
    order = []
    variants = {
        name: lambda n=name, s=sleep: (order.append(n), time.sleep(s)) for name, sleep in (("a", 0.002), ("b", 0.02))
    }
    timings = timing.measure(variants, torch.device("cpu"))
    assert 2 <= timings["a"]["ms"] < 20 <= timings["b"]["ms"]
    assert timings["b"]["calls"] >= timing.LEAST_TURNS
    assert "".join(order).count("ab") >= 3


def test_switching_between_variants_is_not_timed():
    current, ran = [], set()
    variants = {name: lambda name=name: (ran.add((name, current[-1])), time.sleep(0.01)) for name in "ab"}
    timings = timing.measure(variants, torch.device("cpu"), lambda name: (current.append(name), time.sleep(0.1)))
    assert ran == {("a", "a"), ("b", "b")}
    assert timings["a"]["ms"] < 100


def test_a_run_records_times_errors_memory_and_missing_peers(tmp_path, monkeypatch):
    monkeypatch.setitem(peers.PEERS, "missing", peers.Peer(None, "no-such-package"))
    monkeypatch.setitem(peers.PEERS, "broken", peers.Peer(lambda narrow: 1 / 0))
    monkeypatch.setitem(peers.PEERS, "careless", peers.Peer(lambda narrow: lambda *a: 1.2 * peers.grouped_mm(*a)))
    extra = ["--peer", "missing", "--peer", "broken", "--peer", "careless", "--output", str(tmp_path / "out.json")]
    result = CliRunner().invoke(app, COMMAND + extra)
    assert result.exit_code == 0, result.output
    records = json.loads((tmp_path / "out.json").read_text())["workloads"]["toy"]["implementations"]
    assert [records[name]["status"] for name in ("missing", "broken", "careless")] == ["absent", "failed", "wrong"]
    assert {name for name in records if "forward_backward" in records[name]} == {"sparsemesh", "grouped_mm", "bmm"}
    assert 256 * 64 * 2 < records["sparsemesh"]["kept_bytes"] < records["grouped_mm"]["kept_bytes"] / 2
    assert "absent" in result.stdout
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("factor", [1.03, torch.nan])
def test_a_wrong_answer_of_ours_is_not_timed_and_fails_the_command(monkeypatch, factor):
    monkeypatch.setattr("sparsemesh.tools.moe.bench.fused_moe", lambda *arguments: factor * fused_moe(*arguments))
    result = CliRunner().invoke(app, [*COMMAND, "--json"])
    assert result.exit_code == 1
    assert "forward" not in json.loads(result.stdout)["workloads"]["toy"]["implementations"]["sparsemesh"]
    assert "wrong on toy" in result.stderr


def test_the_geometric_mean_covers_the_training_set_only_and_the_best_peer_is_each_rows():
    def run(theirs):
        times = {"sparsemesh": 1, "peer": theirs, "steady": 2, "bmm": 0.5}
        return {"implementations": {name: {"forward": {"ms": ms, "spread": 0}} for name, ms in times.items()}}

    workloads = {name: run(ms) for name, ms in zip([*TRAINING_SET, "small"], [1, 4, 1, 4, 1, 4, 99], strict=True)}
    heading, *_, means = moe_tables({"workloads": workloads})[1].rows
    assert heading[1:] == ["best peer", "peer", "steady", "bmm"]
    assert means == ["training set, geometric mean", "1.41", "2.00", "2.00", "0.50"]


def test_the_inputs_keep_every_intermediate_at_unit_scale():
    """A GPU that is limited by power is faster on small or repeated values."""
    case = Workload(512, 256, 128, 8, 2).case(torch.device("cpu"))
    x, weights, gate_up, down = (case.tensors[name] for name in ("x", "weights", "gate_up", "down"))
    for values in (x, case.upstream, x @ gate_up[0].T, x[:, :128] @ down[0].T):
        assert (values.dtype, values.float().std().item()) == (torch.bfloat16, pytest.approx(1, rel=0.05))
    assert weights.float().sum(1).tolist() == pytest.approx([1] * 512, rel=0.01)
    assert case.indices.flatten().bincount().tolist() == pytest.approx([128] * 8, rel=0.25)


def test_a_workload_without_backward_runs_without_gradients(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "toy", Workload(128, 64, 32, 4, 2, backward=False))
    seen = set()
    monkeypatch.setattr(
        "sparsemesh.tools.moe.bench.fused_moe", lambda *given: seen.add(given[0].requires_grad) or fused_moe(*given)
    )
    ours = json.loads(CliRunner().invoke(app, [*COMMAND, "--json"]).stdout)["workloads"]["toy"]["implementations"][OURS]
    assert (seen, list(ours["error_ratios"]), "forward" in ours, "kept_bytes" in ours) == (
        {False},
        ["out"],
        True,
        False,
    )


def test_granite_gets_its_real_skewed_routing():
    indices = WORKLOADS["granite"].case(torch.device("cpu")).indices
    load = indices.flatten().bincount()
    assert (indices.shape, len(load)) == ((8192, 8), 32)
    assert load.max() > 2 * load.float().mean()


@pytest.mark.parametrize("command", ["model --model tiny --seq-len", "experts --part predicted --tokens"])
def test_a_size_that_no_memory_holds_names_its_option(command):
    result = CliRunner().invoke(app, f"bench {command} {10**14}", catch_exceptions=False)
    assert (result.exit_code, command.split()[-1] in result.stderr.splitlines()[-1]) == (1, True)


def test_the_model_benchmark_compares_stock_with_ours():
    result = CliRunner().invoke(app, ["bench", "model", "--model", "tiny", "--seq-len", "16", "--json"])
    assert result.exit_code == 0, result.output
    stock, ours = json.loads(result.stdout)["workloads"]["tiny"]["implementations"].values()
    assert ours["loss"] == pytest.approx(stock["loss"], rel=1e-2)
    assert min(stock["forward_backward"]["ms"], ours["forward_backward"]["ms"]) > 0
