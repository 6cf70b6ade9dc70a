"""Random quantized layers, and the formats in `check moe` and `tune`."""

import pytest
import torch
from forked import fork_children
from moe_cases import HALF, KERNEL_DEVICE
from tables import H100
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.core.devices import INTERPRETER, TYPICAL_GPUS
from sparsemesh.core.replay.calls import forget_tapes
from sparsemesh.moe import dispatch
from sparsemesh.moe.backends.triton import steps
from sparsemesh.moe.menu import BACKWARD, FORWARD, FP8_CONFIGS
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.check import plan_moe
from sparsemesh.tools.moe.probe import MoEProbe, Problem
from sparsemesh.tools.tune.search import Search
from sparsemesh.tuning.lookup import forget

CPU = torch.device("cpu")
SCHEMES = {(name, block) for name, each in FORMATS.items() for block in each.blocks}
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="its jobs run in the interpreter")


@pytest.mark.parametrize(("format", "block"), sorted(SCHEMES))
def test_random_weights_repeat_differ_and_keep_unit_scale(format, block):
    layer = Layer(300, 300, 8, 1, pair=True).quantize(format, block[1])
    first, again = layer.parameters(CPU), layer.parameters(CPU)
    gate = first["gate"].dequantize(torch.float64)
    assert (first["gate"].block, gate.shape) == (block, (8, 300, 300))
    assert 0.85 < gate.square().sum(2).mean().sqrt() < 1.15
    assert torch.equal(gate, again["gate"].dequantize(torch.float64))
    assert not torch.equal(gate, first["up"].dequantize(torch.float64))
    experts = layer.case(first, layer.route(5, 0, CPU)).arguments()[2]
    assert dispatch.shape_of(experts.to(layer.dtype), 5) == layer.shape(5)


@pytest.mark.parametrize("gpu", TYPICAL_GPUS.values(), ids=TYPICAL_GPUS)
def test_the_gate_has_every_config_on_every_format_and_every_block_in_both_passes(gpu):
    checks = [(probe.op, name, probe.problem.layer) for probe, name in plan_moe(gpu).checks]
    checks = [check for check in checks if check[2].format and not check[2].fp8]
    names = [(op, name) for op in (FORWARD, BACKWARD) for name in op.menu(gpu).keys() - FP8_CONFIGS]
    wanted = {(op, name, format) for op, name in names for format in FORMATS}
    assert {(op, name, layer.format) for op, name, layer in checks} == wanted
    blocks = {(op, layer.format, layer.parameters(torch.device("meta"))["down"].block) for op, _, layer in checks}
    assert blocks == {(op, *scheme) for op in (FORWARD, BACKWARD) for scheme in SCHEMES}
    assert any(layer.bias and all(layer.ranks) for *_, layer in checks)
    assert all(layer.model_width % 64 and layer.expert_width % 64 for *_, layer in checks)


def test_the_probe_sees_a_kernel_that_reads_another_experts_scales(monkeypatch):
    real = steps.project

    def careless(rows, matrix, *rest, forward):
        real(rows, matrix if forward else matrix._replace(scales=matrix.scales.roll(1, 0)), *rest, forward=forward)

    probe = MoEProbe(Problem(Layer(64, 32, 3, 1, HALF, format="int4"), tokens=20, busy=2), backward=True)
    assert probe.check("16x128", torch.device(KERNEL_DEVICE)) is None
    monkeypatch.setattr(steps, "project", careless)
    forget_tapes()
    assert probe.check("16x128", torch.device(KERNEL_DEVICE)).startswith("inaccurate: x")


def test_a_probe_is_traced_on_packed_meta_tensors(monkeypatch):
    seen = []
    monkeypatch.setattr(dispatch, "launch", lambda sequence, experts, *_: seen.append(experts))
    MoEProbe(Problem(Layer(4096, 4096, 256, 1, format="mxfp4"), 8), backward=False).trace("generic", H100)
    assert {(each.down.values.is_meta, each.down.format.name, each.dtype) for each in seen} == {
        (True, "mxfp4", torch.bfloat16)
    }


@interpreted
def test_tune_writes_rows_that_answer_for_their_format_alone(tuning_dir, monkeypatch):
    fork_children(monkeypatch)
    result = CliRunner().invoke(app, "tune --shape 32,32,2,2 --tokens 1 --format nf4 --only backward")
    assert result.exit_code == 0, result.output
    forget()
    shape = Layer(32, 32, 2, 2).shape(1)
    sources = {each: BACKWARD.choose(shape._replace(format=each), INTERPRETER).source for each in ("nf4", "int4", "")}
    assert [source.startswith(str(tuning_dir)) for source in sources.values()] == [True, False, False]


@interpreted
def test_tune_takes_each_format_in_a_checkpoints_layout(monkeypatch):
    jobs = []
    monkeypatch.setattr(Search, "run", lambda search, given: jobs.extend(given))
    command = "tune --workload gpt-oss-20b --format mxfp4 --format fp8 --format fp8 --group-size 2 --lora 8"
    assert CliRunner().invoke(app, command).exit_code == 0
    assert [job.shapes[0][-3:-1] for job in jobs] == [(0, "mxfp4")] * 2 + [(0, "fp8")] * 2
    assert {(job.layer.transposed, job.layer.bias, job.probe.problem.is_frozen) for job in jobs} == {
        (False, True, True)
    }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune --shape 32,32,2,2 --format int3", "--format must be one of fp8"),
        ("tune --select 8 --format nf4", "--format needs"),
    ],
)
def test_a_mistake_is_named(command, message):
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
