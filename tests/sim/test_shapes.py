"""Runs without values, and the costs of our own ops."""

import json
import math
import runpy
import statistics
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from sparsemesh import MoE, fused_moe, sim, simulate
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.moe.cases import MATRICES
from sparsemesh.tools.moe.lora import costs as lora_costs
from sparsemesh.tools.moe.workloads import WORKLOADS

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"


def test_shapes_alone_give_the_same_time_and_memory():
    def program():
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).cuda().bfloat16()
        for module in (*model, model):
            fully_shard(module)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(32, 64, dtype=torch.bfloat16, device="cuda")).sum().backward()
        optimizer.step()

    real, fake = (simulate(program, "h100-8", ranks=2, values=values) for values in (True, False))
    assert (real.op_log, real.peak_memory) == (fake.op_log, fake.peak_memory)
    assert real.overlap[0].exposed < real.overlap[0].communication


def test_it_holds_what_this_machine_could_not():
    def program():
        dist.all_reduce(x := torch.ones(2**34, device="cuda"))
        return x.sum().item()

    result = simulate(program, "h100-4x8", values=False)
    assert result.peak_memory == pytest.approx([2**36] * 32)
    assert math.isnan(result.returns[0])
    assert "is NaN" in result.notes[0]


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_layer_is_quantized_on_shapes_alone(format):
    def program():
        layer = MoE(64, 32, 2, 2, device="cuda").quantize(format, fp8=True)
        layer(torch.randn(4, 64, device="cuda")).sum().backward()
        return {name: (each.dtype, each.shape) for name, each in layer.named_parameters()}

    real, fake = (simulate(program, "h100-8", ranks=1, values=values) for values in (True, False))
    assert fake.returns == real.returns
    assert fake.seconds == pytest.approx(real.seconds, rel=0.05)


def test_a_branch_on_a_missing_value_names_its_line():
    with pytest.raises(sim.SimulationError, match=r"no value for this bool tensor\n  at .*`.*randn"):
        simulate(lambda: bool(torch.randn(9).sum() > 0), "h100-8", values=False)


def test_a_router_gets_the_routing_that_was_assumed():
    def program():
        sent = torch.randn(4000, 4).topk(1).indices.flatten().bincount(minlength=4)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        rows = torch.empty(int(received.sum()), 8)
        dist.all_to_all_single(rows, torch.randn(4000, 8), received.tolist(), sent.tolist())
        return len(rows)

    result = simulate(program, "h100-8", ranks=4, values=False, routing=[5, 2, 1, 0])
    assert result.returns == pytest.approx([10000, 4000, 2000, 0], rel=0.05)
    assert result.notes == ["where topk chose 1 of 4, it assumed routing by the given weights"]
    assert simulate(program, "h100-8", ranks=4, values=False).returns == pytest.approx([4000] * 4, rel=0.05)
    with pytest.raises(ValueError, match="routing has 3 weights, and the program chose among 4"):
        simulate(program, "h100-8", ranks=4, values=False, routing=[5, 2, 1])


def test_the_layer_keeps_its_values_and_is_one_op_each_way():
    def program():
        torch.manual_seed(0)
        layer, x = MoE(16, 8, 4, 2), torch.randn(10, 16, requires_grad=True)
        layer(x).sum().backward()
        return x.grad

    result = simulate(program, "h100-8", ranks=1)
    assert torch.equal(result.returns[0], program())
    assert [op.op for op in result.op_log if "moe" in op.op] == ["moe_forward", "moe_backward"]


def _layer_step(name, rank=0, frozen=()):
    def program():
        case = WORKLOADS[name].case(torch.device("cpu"), rank)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        case.run(fused_moe, frozen)
        return torch.cuda.max_memory_allocated() - before

    result = simulate(program, "h100-8", ranks=1, values=False)
    return sum(op.end - op.start for op in result.op_log if "moe" in op.op), result.returns[0]


def test_the_layer_costs_what_it_did_on_the_h100():
    measured = json.loads((RESULTS / "moe-h100.json").read_text())["workloads"]
    times = {name: run["implementations"][OURS].get("forward_backward") for name, run in measured.items()}
    errors = [abs(1e3 * _layer_step(name)[0] / time["ms"] - 1) for name, time in times.items() if time]
    assert statistics.median(errors) < 0.15
    peak = json.loads((RESULTS / "scaling-h100.json").read_text())["runs"][0]["peak_bytes"]
    assert _layer_step("granite")[1] == pytest.approx(peak, rel=0.05)


def test_lora_costs_a_read_of_each_thin_gemms_wide_operand(monkeypatch):
    """Of the eight, four gather tokens, two read the activation, and two the pre-activation's gradient."""
    rows, width, inner, bandwidth = 8192 * 8, 2048, 768, 3e12
    frozen, narrow, wide = (_layer_step("qwen3-30b", rank, MATRICES) for rank in (0, 16, 64))
    assert frozen[0] < narrow[0] < wide[0] < _layer_step("qwen3-30b", 64)[0]
    factors = 128 * 16 * (2 * width + 3 * inner)
    assert 4 * factors + rows * 2 * (inner + 64) < narrow[1] - frozen[1] < 128 * width * inner * 2
    monkeypatch.setattr(lora_costs, "GATHERED_RATE", (rate := lora_costs.GATHERED_RATE) / 2)
    slower = _layer_step("qwen3-30b", 16, MATRICES)
    assert slower[0] - narrow[0] == pytest.approx(4 * rows * width * 2 / (rate * bandwidth), rel=1e-3)


def test_single_ops_cost_what_they_did_on_the_h100():
    cases = runpy.run_path(str(RESULTS.parent / "simulator_ops.py"))["CASES"]
    measured = json.loads((RESULTS / "step-h100.json").read_text())["ops"]

    def ratio(name):
        work, start, end = cases[name](), torch.cuda.Event(), torch.cuda.Event()
        start.record()
        work()
        end.record()
        return start.elapsed_time(end) / measured[name]

    ratios = simulate(lambda: {name: ratio(name) for name in measured}, "h100-8", ranks=1, values=False).returns[0]
    missed = {name.partition(",")[0] for name, each in ratios.items() if not 0.8 < each < 1.2}
    assert missed == {"sum of each column of heads", "log_softmax of 8192 x 8192", "best 8 of 16384 x 32"}


def test_an_op_that_is_recalled_lays_out_its_results_as_a_real_one():
    def layouts():
        x, y = torch.ones(6, 8), torch.ones(8, 6).T
        results = [x.T + y.T, y * 2, y.long() * 2, y.long() * 2.0, x[1:, 2:], x[2:][1:], *x.split(4, 1), y.reshape(-1)]
        results += [x.add_(y), *y.max(0), torch.add(x, y, out=y.clone()), x.view(torch.int32), x.clone().t_()]
        shares = [each.untyped_storage() is x.untyped_storage() for each in results]
        return shares, [(each.shape, each.stride(), each.storage_offset(), each.dtype) for each in results]

    assert simulate(lambda: [layouts(), layouts()], "h100-8", ranks=1, values=False).returns[0] == [layouts()] * 2
