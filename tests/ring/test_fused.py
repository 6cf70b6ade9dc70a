"""The path that a GPU takes, on the CPU: our calls of cuDNN and flash, answered by stand-ins."""

import weakref

import pytest
import torch
from fused_attention import standing_in

import sparsemesh
from sparsemesh.core import graphs
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.ring import blocks, problem
from sparsemesh.ring.backends import fused
from sparsemesh.ring.blocks import OPEN
from sparsemesh.ring.problem import Problem
from sparsemesh.tools.ring.bench import by_varlen
from sparsemesh.tools.ring.cases import Case, finding, on_the_ring, with_gradients
from sparsemesh.tools.ring.check import cases
from sparsemesh.tools.ring.rehearsal import Rehearsal

CPU = torch.device("cpu")
CASES = cases(3, CPU) | {"documents of one token": Case(12, cu_seqlens=tuple(range(13)))}
OPS = {
    "causal": {"cudnn"},
    "keys of 192 and values of 128": {"cudnn"},
    "a short window": {"flash"},
    "keys of 20 and values of 36": {"flash"},
    "packed, a long document": {"cudnn", "flash", "varlen"},
    "documents of one token": {"varlen"},
    "decoding with a window": {"flash"},
    "float32": set(),
}


@pytest.fixture
def ops(monkeypatch, plain_cpu):
    """cuDNN's least sizes shrink with the cases."""
    monkeypatch.setattr(fused, "_has_ops", lambda device: True)
    monkeypatch.setattr(fused, "can_use_cudnn_attention", lambda parameters: True)
    for module, name, value in ((problem, "LEAST_PLANNED", 8), (blocks, "LEAST_SIDE", 8), (blocks, "LEAST_AREA", 128)):
        monkeypatch.setattr(module, name, value)
    with standing_in() as stand_ins:
        yield stand_ins


def _run(case):
    inputs = case.inputs(CPU)
    if case.split == "sequence":
        return finding(case, inputs, Rehearsal(case, inputs, 3).results())
    result = sparsemesh.simulate(lambda: on_the_ring(case, inputs, case.plan()), "h100-8", ranks=3)
    return finding(case, inputs, result.returns[0])


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_accurate_on_the_ops_meant_for_it(ops, name):
    assert _run(CASES[name]) is None
    assert set(ops.calls) == OPS[name] if name in OPS else ops.calls


@pytest.mark.parametrize(("arch", "dim", "value_dim"), [(86, 193, 64), (89, 64, 224), (120, 208, 208), (90, 200, 200)])
def test_widths_that_flashs_backward_refuses_on_consumer_gpus(ops, monkeypatch, arch, dim, value_dim):
    ops.arch = arch
    monkeypatch.setattr(fused, "gpu_of", lambda device: TYPICAL_GPUS["portable"]._replace(arch=arch))
    assert _run(Case(20, cu_seqlens=(0, 2, 4, 20), dim=dim, value_dim=value_dim)) is None
    assert set(ops.calls) == {"flash", "varlen"}


def test_packed_batches_stop_paying_for_plans(ops):
    for length in range(90, 110):
        case = Case(length, cu_seqlens=(0, length % 7 + 1, length), batch=2, heads=1, kv_heads=1, dim=8, value_dim=8)
        ring = Rehearsal(case, case.inputs(CPU), 3)
        for rank in range(3):
            ring.forward(rank)
    assert len(ops.plans) <= 10 < ops.calls["cudnn"] / 8  # Sides of 8, 16 and 32, and two triangles.


def test_the_documents_that_a_graph_reads_outlive_the_cache(ops, monkeypatch):
    def attend(edge):
        fused.forward(Problem(q, q, q, OPEN, 0, (0, edge, 16), False, 1.0))
        return weakref.ref(fused._documents((0, edge, 16), 1, CPU)[0])

    q = torch.randn(1, 16, 2, 8).half()
    fused._documents.cache_clear()
    captured, eager = attend(3), attend(4)
    for module in (fused, graphs):
        monkeypatch.setattr(module, "is_capturing", lambda device: True)
    attend(3)
    with pytest.raises(RuntimeError, match="run it once before the capture"):
        attend(5)
    fused._documents.cache_clear()
    assert (captured().tolist(), eager()) == ([0, 3, 16], None)


def test_deterministic_algorithms_and_torchs_refusal_each_leave_cudnn_out(ops, monkeypatch, dirty_memory):
    assert _run(CASES["causal"]) is None
    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(fused, "can_use_cudnn_attention", lambda parameters: False)
    assert _run(CASES["causal"]) is None
    assert set(ops.calls) == {"flash"}


def test_the_benchmarks_peer_computes_the_same_thing(ops):
    inputs = (case := CASES["packed"]).inputs(CPU)
    assert finding(case, inputs, with_gradients(by_varlen(case.cu_seqlens, CPU), *inputs)) is None
    assert ops.calls == {"varlen": 2}


@pytest.mark.parametrize("recurs", [True, False])
def test_tensors_off_their_alignment_are_copied(ops, recurs):
    q, k, v = (torch.randn(1 + 16 * 2 * 8).half()[1:].view(1, 16, 2, 8) for _ in range(3))
    found, aligned = (
        fused.forward(Problem(*qkv, OPEN, 0, (), recurs, 1.0)) for qkv in ((q, k, v), (q + 0, k + 0, v + 0))
    )
    torch.testing.assert_close(found, aligned, rtol=0, atol=0)


@pytest.mark.parametrize(("left", "bounds", "recurs"), [(OPEN, (), True), (3, (), False), (OPEN, (0, 50, 128), False)])
def test_torchs_own_shape_functions_take_our_calls(monkeypatch, left, bounds, recurs):
    monkeypatch.setattr(fused, "can_use_cudnn_attention", lambda parameters: True)
    sizes = ((4, 64), (2, 64), (2, 32))
    q, k, v = (torch.empty(2, 128, *size, dtype=torch.bfloat16, device="meta") for size in sizes)
    block = Problem(q, k, v, left, 0, bounds, recurs, 1.0)
    out, lse = fused.forward(block)
    results = [out, lse, *fused.backward(out, out, lse, block)]
    assert [each.shape for each in results] == [(2, 128, 4, 32), (2, 4, 128), q.shape, k.shape, v.shape]
    assert all(each.is_contiguous() for each in results)
