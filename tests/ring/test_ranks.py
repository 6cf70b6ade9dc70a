"""Ring attention on gloo's processes and on the simulator's ranks, against one device."""

import json
import runpy
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from typer.testing import CliRunner

import sparsemesh
from sparsemesh.cli import app
from sparsemesh.ring import accumulator, reference
from sparsemesh.tools.ring import check
from sparsemesh.tools.ring.bench import LAYER, error_ratios
from sparsemesh.tools.ring.cases import Case, finding, on_the_ring
from sparsemesh.tools.ring.rehearsal import Rehearsal

pytestmark = pytest.mark.usefixtures("plain_cpu")
ROOT, CPU = Path(__file__).parents[2], torch.device("cpu")
SIMULATED = ("fewer tokens than ranks", "a window to both sides", "packed", "split by head, 4 queries", "decoding")


def _simulated(case, ranks, values=True):
    inputs = case.inputs(CPU) if values else None

    def forward():
        plan = case.plan()
        heads = (case.heads, case.kv_heads, case.kv_heads)
        shards = (torch.empty(1, plan.sizes[dist.get_rank()], each, case.dim, dtype=case.dtype) for each in heads)
        sparsemesh.ring_attention(*shards, plan, causal=case.causal, window=case.window)

    program = (lambda: on_the_ring(case, inputs, case.plan())) if values else forward
    return inputs, sparsemesh.simulate(program, "h100-4x8", ranks=ranks, values=values)


def _bytes_sent(result):
    return sum(op.bytes for op in result.op_log if op.op == "send")


def test_the_reference_is_torchs_attention_under_a_mask_written_out():
    q, k, v, _ = Case(9, dtype=torch.float64, value_dim=8).inputs(CPU)
    seen = torch.tensor([[(i < 4) == (j < 4) and i - 3 < j <= i for j in range(9)] for i in range(9)])
    assert torch.equal(reference.visible(torch.arange(9), 9, causal=True, window=3, cu_seqlens=(0, 4, 9)), seen)
    theirs = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), seen, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(reference.attention(q, k, v, seen, scale=0.3), theirs.transpose(1, 2))


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 3), ("gloo", 4), ("sim", 8)])
def test_the_check_passes_and_catches_its_faults(backend, ranks, monkeypatch):
    if backend == "sim":  # Its ranks take turns, and each op is metered.
        some = {name: check.cases(ranks, CPU)[name] for name in SIMULATED}
        monkeypatch.setattr(check, "cases", lambda *_: some)
    result = CliRunner().invoke(app, ["check", "ring", "--backend", backend, "--ranks", str(ranks), "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [arm["fault"] for arm in report["red_arms"] if arm["caught"]] == list(check.faults(ranks))
    assert [row["problem"] for row in report["checks"] if not row["finding"]] == list(check.cases(ranks, CPU))


def test_the_check_fails_on_a_wrong_merge_and_on_a_fault_that_it_misses(monkeypatch):
    monkeypatch.setattr(check, "cases", lambda *_: {"the case": Case(16)})
    command = partial(CliRunner().invoke, app, ["check", "ring", "--backend", "sim", "--ranks", "2"])
    assert "Passed" in command().output
    merge = accumulator.merge
    monkeypatch.setattr(accumulator, "merge", lambda parts, lses, *rest: merge(parts, [0 * lse for lse in lses], *rest))
    assert (result := command()).exit_code == 1
    assert "the case: out is off by" in result.output
    monkeypatch.setattr(check, "finding", lambda *_: None)
    assert (result := command()).exit_code == 1
    assert "was not caught" in result.output


def test_the_error_at_32_ranks_is_at_most_twice_that_of_one_device():
    inputs = (case := Case(32 * 16 + 5, dim=128, value_dim=128)).inputs(CPU)
    ratios = error_ratios(case, inputs, Rehearsal(case, inputs, 32).results())
    assert max(ratio for each in ratios.values() for ratio in each) <= 2


def test_packed_documents_with_a_window_at_32_ranks():
    inputs, result = _simulated(case := Case(301, window=9, cu_seqlens=(0, 7, 200, 301), dtype=torch.float32), 32)
    assert finding(case, inputs, result.returns[-1]) is None


def test_float32_keeps_the_rule_where_queries_have_few_keys():
    """Their gradients are small differences. Whether float32 loses them depends on the draw, and on the CPU's sums."""
    for length in range(40, 60):
        inputs, result = _simulated(case := Case(length, window=2, dtype=torch.float32), 1)
        assert finding(case, inputs, result.returns[0]) is None


@pytest.mark.parametrize(("window", "tokens"), [(None, 6 * 8192 + 6 * 4096), (100, 6 * 99)])
def test_only_the_kv_heads_of_visible_keys_are_sent(window, tokens):
    """Of each two ranks, one sees the other's whole shard and the other half. A window crosses six chunks' edges."""
    _, result = _simulated(LAYER._replace(length=4 * 8192, window=window), 4, values=False)
    assert _bytes_sent(result) == tokens * 2 * 8 * 128 * 2


def test_memory_does_not_grow_with_the_ring():
    short, long = (_simulated(LAYER._replace(length=8192 * n), n, values=False)[1].peak_memory for n in (10, 13))
    assert max(long) <= 1.01 * max(short) < 10 * 8192 * 64 * 128 * 2


def test_decoding_sends_the_queries_and_not_the_cache():
    short, long = (_simulated(Case(length, split="decode", queries=7), 4)[1] for length in (71, 1031))
    query, answer = 4 * 64 * 2, 4 * (64 * 2 + 4)
    assert _bytes_sent(short) == _bytes_sent(long) == 7 * 3 * (query + answer)


def test_nine_tenths_of_the_communication_is_hidden_on_two_nodes_as_the_stored_result_says():
    script = runpy.run_path(str(ROOT / "benchmarks" / "ring_simulated.py"))
    hidden = script["predicted"](*script["HIDING"])["hidden"]
    assert min(hidden.values()) >= 0.9
    stored = json.loads((ROOT / "benchmarks" / "results" / "ring-simulated.json").read_text())
    assert hidden == pytest.approx(stored["hiding"]["hidden"], abs=0.005)


@pytest.mark.parametrize(
    ("cubes", "tokens", "kv_blocks", "hops"),
    [((2, 4), 8192, 1, {1}), ((1, 4), 8192, 2, {1, 3}), ((2, 2), 4 * 9000, 9, {1})],
)
def test_the_chips_op_log(cubes, tokens, kv_blocks, hops):
    torch.manual_seed(0)
    result = runpy.run_path(str(ROOT / "examples" / "ring_attention_on_a_chip.py"))["main"](cubes, tokens)
    count, copies = cubes[0] * cubes[1], [op for op in result.op_log if op.op == "ipcq_copy"]
    assert list(Counter(op.rank for op in result.op_log if op.op == "dma_write").values()) == [1] * count
    assert len(copies) == (count - 1) * kv_blocks * 2 * count
    assert {op.hops for op in copies} == hops
    assert all(op.detail.startswith("west") for op in copies)
    assert max(result.peak_scratch) < 600 * 1024
