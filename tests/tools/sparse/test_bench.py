"""`sparsemesh bench sparse`."""

import json
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.hf.sparse.families import SINCE
from sparsemesh.sparse import api, operators
from sparsemesh.sparse.grouped import api as grouped
from sparsemesh.sparse.loss import autograd
from sparsemesh.tools.bench import timing
from sparsemesh.tools.sparse import bench_layer, bench_ops, bench_step, deepgemm
from sparsemesh.tools.sparse.bench import TINY, WORKLOADS
from sparsemesh.tools.sparse.bench_families import without_too_new
from sparsemesh.tools.sparse.bench_stock import longest_fitting
from sparsemesh.tools.sparse.report import sparse_tables

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:flex_attention called without")]


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "TURN_MS", 0.01)


def bench(*workloads, options=("--json",)):
    names = [word for name in workloads for word in ("--workload", name)]
    return CliRunner().invoke(app, ["bench", "sparse", *names, *map(str, options)])


def test_results_are_checked_timed_and_saved(tmp_path):
    assert list(TINY) == [f"tiny-{name}" for name in WORKLOADS]
    result = bench(*TINY, options=["--output", tmp_path / "out.json"])
    assert (result.exit_code, "attend alone" in result.stdout) == (0, True), result.stderr
    saved = json.loads((tmp_path / "out.json").read_text())
    workloads = saved["workloads"]
    assert all("time" in run for each in workloads.values() for run in each["implementations"].values())
    a_query = 2 * 4 * 16 * (48 + 32)
    flops = [each["flops"] for each in workloads.values() if "flops" in each]
    assert flops == [40 * a_query, 100 * a_query, 50 * a_query, 6 * a_query, *[2 * 8 * 32 * sum(range(25, 65))] * 2]
    ours = workloads["tiny-prefill"]["implementations"]["sparsemesh"]
    assert ours["tflops"] * 1e12 * ours["time"]["ms"] / 1e3 == pytest.approx(flops[0])

    (table,) = sparse_tables({"workloads": {"prefill": workloads["tiny-prefill"]}})
    assert ("published" in table.rows[0][-1], "FlashMLA" in table.rows[1][-1]) == (True, True)


@pytest.mark.parametrize(
    ("workload", "owner", "name", "spoil"),
    [
        ("tiny-decode", api, "sparse_attention", lambda results: results[0][-1, -1].zero_()),
        ("tiny-backward", operators, "sparse_backward", lambda grads: grads[0][-1, -1].zero_()),
        ("tiny-backward", operators, "sparse_backward", lambda grads: grads[1].mul_(1.1)),
        ("tiny-indexer-loss-layer", autograd, "loss_backward", lambda grads: grads[1].mul_(1.1)),
        ("tiny-grouped-qwen4", grouped, "grouped_sparse_attention", lambda out: out[0, -1].zero_()),
        ("tiny-scores", api, "index_scores", lambda scores: scores[0, 0, -1].zero_()),
        ("tiny-scores-fp8", api, "index_scores", lambda scores: scores.mul_(1.01)),
        ("tiny-step", api, "select_keys", lambda tokens: tokens[..., -1].fill_(-1)),
        ("tiny-step", api, "sparse_attention", lambda results: results[0].mul_(1.1)),
    ],
)
def test_a_wrong_result_is_not_timed(monkeypatch, workload, owner, name, spoil):
    real = getattr(owner, name)

    def faulty(*arguments, **options):
        spoil(results := real(*arguments, **options))
        return results

    monkeypatch.setattr(owner, name, faulty)
    result = bench(workload)
    ours = json.loads(result.stdout)["workloads"][workload]["implementations"]["sparsemesh"]
    assert (result.exit_code, ours["status"], "time" in ours) == (1, "wrong", False)


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (1.1, "wrong"), (None, "failed")])
def test_cudnn_is_timed_only_if_it_is_right(monkeypatch, factor, status):
    def stand_in(call, out, lse):
        given = [True, True], call.q, *call.kv, call.indices, call.value_dim, call.scale
        return lambda grad: [factor * each for each in operators.sparse_backward(out, lse, grad, 0 * lse, *given)]

    monkeypatch.setattr(bench_ops, "cudnn_backward", stand_in)
    result = json.loads(bench("tiny-backward").stdout)
    (table,) = sparse_tables(result)
    assert result["workloads"]["tiny-backward"]["implementations"]["cuDNN"]["status"] == status
    assert (table.rows[2][0], bool(table.rows[2][4])) == ("tiny-backward, cuDNN", status == "ok")


@pytest.mark.parametrize(("ahead", "status"), [(0, "ok"), (1, "wrong"), (None, "failed")])
def test_deepgemm_is_timed_only_if_it_scores_and_masks_the_same_keys(monkeypatch, ahead, status):
    def fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits):
        scores = ((q.float() @ kv[0].float().T).relu() * weights[..., None]).sum(1) * kv[1]
        places = torch.arange(len(kv[0]), device=q.device)
        is_hidden = (places < starts[:, None]) | (places >= ends[:, None] + ahead)
        return scores.masked_fill(is_hidden & clean_logits, -torch.inf)

    monkeypatch.setattr(deepgemm, "_library", lambda device: SimpleNamespace(fp8_mqa_logits=fp8_mqa_logits))
    found = json.loads(bench("tiny-scores-fp8").stdout)["workloads"]["tiny-scores-fp8"]
    peer = found["implementations"]["DeepGEMM"]
    assert (found["shape"]["dtype"], peer["status"], "time" in peer) == ("float8_e4m3fn", status, status == "ok")


def test_a_step_that_keeps_the_position_of_its_capture_is_wrong(monkeypatch):
    monkeypatch.setattr(bench_step, "in_graph", lambda work, device: work() or (lambda: None))
    assert "not those of the best pools" in bench("tiny-step").stderr


@pytest.mark.parametrize(("limit", "expected"), [(0, 0), (10, 10), (79, 70), (119, 110), (9999, 200)])
def test_the_longest_length_is_found_in_few_tries(limit, expected):
    tried = []
    assert longest_fitting(lambda tokens: tried.append(tokens) or tokens <= limit, 10, 200) == expected
    assert len(tried) <= 9


@pytest.mark.parametrize(("factor", "status"), [(1.0, 0), (1.1, 1)])
def test_the_layer_is_held_to_stock_where_that_still_fits_while_it_is_timed(monkeypatch, factor, status):
    def layer_works(tokens, device, backward, tiny):
        calls = []

        def stock():
            calls.append(tokens)
            if tokens > 48 or (tokens == 48 and len(calls) > 1):
                raise torch.OutOfMemoryError
            return torch.ones(1, tokens, 4)

        return {"stock": stock, "sparsemesh": lambda: torch.full((1, tokens, 4), factor)}

    monkeypatch.setattr(bench_layer, "layer_works", layer_works)
    result = bench("tiny-layer")
    found = json.loads(result.stdout)["workloads"]["tiny-layer"]
    assert (result.exit_code, found["longest"]["tokens"]) == (status, 64)
    assert found["shape"]["tokens"] == (48 if status else 32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_names_a_tiny_workload():
    result = bench("prefill")
    assert (result.exit_code, "--workload tiny-" in result.stderr) == (2, True)


def test_layers_that_need_a_newer_transformers_are_refused_or_else_left_out(monkeypatch):
    monkeypatch.setitem(SINCE, "qwen4", "9.0")
    result = bench("tiny-qwen4-layer")
    assert (result.exit_code, "before transformers 9.0" in result.stderr) == (2, True)
    with pytest.warns(RuntimeWarning, match="qwen4-layer cannot run"):
        assert without_too_new(["layer", "qwen4-layer"], False) == ["layer"]
