"""FP8 activations in `check moe`, `tune`, `bench moe` and the simulator."""

from dataclasses import replace

import pytest
import torch
from moe_cases import HALF, KERNEL_DEVICE
from tables import H100, row, write
from typer.testing import CliRunner

from sparsemesh import ExpertParallel, QuantizedWeight, fused_moe, simulate
from sparsemesh.cli import app
from sparsemesh.core.devices import INTERPRETER, TYPICAL_GPUS
from sparsemesh.moe.menu import BACKWARD, FORWARD, FP8_CONFIGS
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.check import plan_moe
from sparsemesh.tools.moe.probe import MoEProbe, Problem
from sparsemesh.tools.moe.quantized import steps
from sparsemesh.tools.moe.quantized.command import rows_of
from sparsemesh.tools.moe.quantized.faults import FP8_RED_ARMS
from sparsemesh.tools.tune.search import Search
from sparsemesh.tuning.lookup import forget

LAYER = Layer(2048, 1024, 4, 4, format="fp8", fp8=True)
SMALL = Layer(160, 32, 1, 1, HALF, format="fp8", fp8=True)


@pytest.mark.parametrize("gpu", [*TYPICAL_GPUS.values(), INTERPRETER], ids=lambda gpu: gpu.target)
def test_the_gate_has_each_of_its_configs_and_no_other_on_it(gpu):
    plan = plan_moe(gpu)
    planned = {(probe.op, name) for probe, name in plan.checks if probe.problem.layer.fp8}
    assert planned == {(op, name) for op in (FORWARD, BACKWARD) for name in FP8_CONFIGS & op.menu(gpu).keys()}
    assert tuple(arm for arm, probe, _ in plan.red_arms if probe.problem.layer.fp8) == FP8_RED_ARMS


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_the_gate_has_each_hopper_config_in_both_formats(format):
    checks = [(probe, name) for probe, name in plan_moe(H100).checks if probe.problem.layer.format == format]
    wanted = {(op, name) for op in (FORWARD, BACKWARD) for name in FP8_CONFIGS if name.startswith("hopper")}
    assert wanted <= {(probe.op, name) for probe, name in checks}


@pytest.mark.parametrize("arm", [None, *FP8_RED_ARMS], ids=["honest", "doubled", "unrounded"])
def test_each_planted_fault_is_caught_for_what_it_is(arm):
    finding = MoEProbe(Problem(SMALL, 16), False, arm).check("fp8-16", torch.device(KERNEL_DEVICE))
    assert finding.startswith(arm.finding) if arm else finding is None


def test_a_row_answers_only_for_its_own_activations_and_others_are_stored_as_before(tuning_dir):
    shape = LAYER.shape(512)
    assert FORWARD.heuristic(shape, H100) != "hopper-fp8-repack"
    write(tuning_dir, row(shape, "hopper-fp8-repack"), row(shape._replace(fp8=False), "hopper-wide"))
    assert [FORWARD.choose(shape._replace(fp8=fp8), H100).name for fp8 in (True, False)] == [
        "hopper-fp8-repack",
        "hopper-wide",
    ]
    assert FORWARD.table_file(tuning_dir, H100).path.read_text().count('"fp8": ') == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="its jobs are the interpreter's")
def test_tune_takes_it(monkeypatch):
    jobs = []
    monkeypatch.setattr(Search, "run", lambda search, given: jobs.extend(given))
    assert CliRunner().invoke(app, "tune --workload qwen3-30b --format mxfp4 --fp8").exit_code == 0
    assert [(job.shapes[0].format, job.shapes[0].fp8) for job in jobs] == [("mxfp4", True)] * 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune --shape 32,32,2,2 --fp8", "--fp8 is not for experts in bfloat16"),
        ("bench moe --format int4 --fp8", "--fp8 is not for experts in int4"),
        ("bench moe --fp8", "need a --format"),
    ],
)
def test_a_mistake_is_named(command, message):
    result = CliRunner().invoke(app, command)
    assert (result.exit_code != 0, message in result.stderr) == (True, True), result.stderr


@pytest.mark.usefixtures("plain_cpu")
def test_bench_rounds_for_us_alone_and_holds_each_entrant_to_its_own_reference():
    *forward, training = rows_of(["fp8"], ["qwen3-30b"], ["vllm-a8"], None, None, fp8=True)
    assert [each.tokens for each in forward] == [1, 16, 256, 4096]
    assert [each.layer.fp8 for each in (*forward[0].entrants, *training.entrants)] == [True, False, False, True, False]
    ours = [each._replace(layer=replace(SMALL, fp8=each.layer.fp8)) for each in forward[0].entrants[:2]]
    small, cpu = forward[0]._replace(layer=SMALL, tokens=16, entrants=ours), torch.device("cpu")
    assert steps.begin(small, cpu)["configs"] == ["hopper-fp8-48"]
    ratios = [steps.enter(small, each, False, cpu)["error_ratios"]["out"][0] for each in ours]
    assert ratios == pytest.approx([1, 1], abs=0.3)


def simulated(fp8, ranks=1, mesh="h100-8"):
    like = LAYER.parameters(torch.device("meta"))

    def program():
        new = [[torch.empty_like(each, device="cuda") for each in (w.data, w.scales)] for w in like.values()]
        down, gate_up = (QuantizedWeight(*each, "fp8") for each in new)
        x = torch.empty(512, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        indices = torch.arange(0, 4 * ranks, ranks, device="cuda").repeat(512, 1)
        layer = fused_moe if ranks == 1 else ExpertParallel(4 * ranks, waves=1)
        layer(x, indices, x.new_empty(indices.shape), gate_up, down, fp8=fp8).sum().backward()

    return simulate(program, mesh, ranks=ranks, values=False)


def seconds(result):
    return [op.end - op.start for op in result.op_log if op.op.startswith("moe_")]


@pytest.mark.usefixtures("plain_cpu")
def test_the_simulator_predicts_a_gain_in_the_gemms_only_where_a_table_has_one(tuning_dir):
    assert seconds(result := simulated(True, mesh="a100-8")) == pytest.approx(seconds(simulated(False, mesh="a100-8")))
    assert any("no tuning table times fp8=True" in note for note in result.notes)
    for rounded, plain in zip(seconds(simulated(True)), seconds(simulated(False)), strict=True):
        assert 0.5 * plain < rounded < 0.8 * plain
    for op in (FORWARD, BACKWARD):
        write(tuning_dir, row(LAYER.shape(512), "hopper-fp8-128"), op=op)
    forget()
    assert seconds(simulated(True)) == pytest.approx([1.5e-3] * 2, rel=1e-2)


@pytest.mark.usefixtures("plain_cpu")
def test_the_simulator_holds_the_repacked_copy_of_the_larger_matrix(monkeypatch):
    (without,) = simulated(True).peak_memory
    monkeypatch.setenv(BACKWARD.variable, "hopper-fp8-repack")
    assert simulated(True).peak_memory == [without + 4 * 2048 * 2 * 1024]


@pytest.mark.usefixtures("plain_cpu")
def test_the_simulator_sends_the_packed_bytes():
    plain, packed = (max(load.bytes for load in simulated(fp8, 2).link_load) for fp8 in (False, True))
    assert plain - packed == 2 * 512 * (4096 - 2176)
