"""`sparsemesh check moe`: it passes on the real kernels, and fails in each way that it should."""

import json

import pytest
import torch
from moe_cases import HALF, KERNEL_DEVICE
from tables import H100
from toy_op import CPU, ToyJob
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe.backends.triton import steps
from sparsemesh.moe.menu import BACKWARD, FORWARD, FP8_CONFIGS
from sparsemesh.tools.check.gate import Plan, run_gate
from sparsemesh.tools.check.repeats import RedArm
from sparsemesh.tools.check.vetting import compile_all, objection
from sparsemesh.tools.moe import commands
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.check import plan_moe
from sparsemesh.tools.moe.probe import MoEProbe, Problem

TOYS = ToyJob(("steady", "wrong", "raises"))
ARM = RedArm("a toy's fault", "inaccurate")


def check_moe(*arguments):
    return CliRunner().invoke(cli.app, ["check", "moe", *arguments])


def test_the_real_kernels_pass_and_it_says_what_it_left_out():
    result = check_moe("--config", "hopper-32", "--json")
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert [arm["caught"] for arm in report["red_arms"]] == [True] * 9
    assert [check["finding"] for check in report["checks"]] == [None] * (20 if torch.cuda.is_available() else 23)
    assert "hopper-16" in report["not_checked"][1]
    assert any("bfloat16" in line for line in report["not_checked"]) != torch.cuda.is_available()


@pytest.mark.parametrize("gpu", TYPICAL_GPUS.values(), ids=TYPICAL_GPUS)
def test_a_gpu_gets_its_whole_menu_at_the_even_and_at_a_ragged_shape(gpu):
    plan = plan_moe(gpu)
    ragged = (f"T=3001 H=1032 I=520 E=13 K=3 bfloat16{more}" for more in (", skewed", " LoRA 24/70", " LoRA 0/70"))
    for problem in ("T=256 H=2048 I=768 E=16 K=1 bfloat16, even", *ragged):
        planned = [(probe.op, name) for probe, name in plan.checks if str(probe).startswith(problem)]
        assert planned == [(op, name) for op in (FORWARD, BACKWARD) for name in op.menu(gpu) if name not in FP8_CONFIGS]
    assert len(plan.not_checked) == 1


@pytest.mark.parametrize(
    ("red", "green", "message"),
    [
        ("steady", "steady", "planted fault was not caught"),
        ("raises", "steady", "planted fault was not caught"),
        ("wrong", "wrong", "toy 'wrong' on toys: inaccurate"),
        ("wrong", "raises", "toy 'raises' on toys: raised RuntimeError"),
    ],
)
def test_it_fails(monkeypatch, red, green, message):
    plan = Plan([(ARM, TOYS, red)], [(TOYS, green), (TOYS, "steady")], [])
    monkeypatch.setattr(commands, "plan_moe", lambda *_: plan)
    result = check_moe()
    assert (result.exit_code, message in result.stderr, "Passed" in result.stdout) == (1, True, False)


def test_it_does_not_pass_without_a_red_arm_or_without_a_check():
    for arms, checks in (([], [(TOYS, "steady")]), ([(ARM, TOYS, "wrong")], [])):
        assert not run_gate(Plan(arms, checks, []), CPU, 60, lambda *_: None).passed


@pytest.mark.parametrize(("arguments", "message"), [("--config big", "hopper-16"), ("--device 99", "--device is 99")])
def test_a_mistake_is_named(arguments, message):
    result = check_moe(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(("forgotten", "finding"), [(1, "not zero for an expert with no tokens"), (2, "not finite")])
def test_the_probe_sees_a_gradient_that_a_kernel_left_unwritten(monkeypatch, forgotten, finding):
    real = steps.weight_gradient

    def careless(left, right, offsets, out, *rest):
        before = out.clone()
        real(left, right, offsets, out, *rest)
        out[forgotten] = before[forgotten]

    monkeypatch.setattr(steps, "weight_gradient", careless)
    probe = MoEProbe(Problem(Layer(32, 32, 3, 1, HALF), tokens=40, busy=2), backward=True)
    assert finding in probe.check("64x128", torch.device(KERNEL_DEVICE))


def test_compiling_finds_what_does_not_fit_or_spills_or_fails():
    probe = MoEProbe(Problem(Layer(2048, 768, 128, 8), 8192), backward=False)
    misaligned = MoEProbe(Problem(Layer(2047, 767, 128, 8), 8192), backward=False)
    compiled = dict(compile_all([(probe, "blackwell"), (misaligned, "blackwell"), (probe, "unknown")], H100, 300, 1))
    assert objection(compiled[0], H100, allow_spills=False) is None
    assert objection(compiled[0], H100._replace(shared_memory=99 * 1024), True).startswith("does not fit: _up_kernel")
    assert objection(compiled[1], H100, allow_spills=False).startswith("spills")
    assert objection(compiled[1], H100, allow_spills=True) is None
    assert objection(compiled[2], H100, allow_spills=True).startswith("compiling raised KeyError")
