"""`sparsemesh check sparse`: it passes on the real kernels, and fails in each way that it should."""

import json
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.devices import INTERPRETER, TYPICAL_GPUS
from sparsemesh.sparse import dispatch, reference
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.sparse.problem import chunks
from sparsemesh.tools.check.findings import INACCURATE, NOT_FINITE, NOT_REPEATED, dirty_memory
from sparsemesh.tools.check.repeats import repeated
from sparsemesh.tools.sparse.cases import GradientProblem
from sparsemesh.tools.sparse.check import GATED, PROBLEMS, SMALL, plan_sparse
from sparsemesh.tools.sparse.inputs import hard_lists, make_cache, usual_lists
from sparsemesh.tools.sparse.probe import SparseProbe, _judge
from sparsemesh.tools.sparse.truth import Truth, attention_truth

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU


def check_sparse(*arguments):
    return CliRunner().invoke(cli.app, ["check", "sparse", *arguments])


def small(op):
    """A small probe, and the config that suits all."""
    return SparseProbe((next(each for each in SMALL if each.op is op),)), list(op.menus["portable"])[-1]


def test_the_command_runs_what_is_named_and_says_what_it_left_out():
    result = check_sparse("--op", "pool_keys", "--json")
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert ({check["op"] for check in report["checks"]}, len(report["red_arms"])) == ({"pool_keys"}, 1)
    assert any("sparse_backward" in line for line in report["not_checked"])
    assert any("bfloat16" in line for line in report["not_checked"]) != torch.cuda.is_available()


@pytest.mark.parametrize("option", ["--op", "--config"])
def test_an_unknown_name_is_refused(option):
    result = check_sparse(option, "nothing")
    assert (result.exit_code, f"{option} must be one of" in result.stderr) == (2, True)


@pytest.mark.parametrize("op", GATED, ids=lambda op: op.name)
def test_the_real_kernels_pass_and_each_fault_is_caught_for_what_it_is(op):
    probe, name = small(op)
    assert probe.check(name, DEVICE) is None
    arms = plan_sparse(INTERPRETER, [op.name]).red_arms
    assert arms
    for arm, faulty, _ in arms:
        assert (faulty.check(name, DEVICE) or "").startswith(arm.finding), arm.fault


def test_the_real_kernel_passes_in_fp8():
    (problem,) = plan_sparse(INTERPRETER, [SCORE.name]).red_arms[-1][1].problems
    assert (problem.dtype, SparseProbe((problem,)).check("32x128", DEVICE)) == (torch.float8_e4m3fn, None)


@pytest.mark.parametrize("gpu", TYPICAL_GPUS.values(), ids=TYPICAL_GPUS)
def test_a_gpu_gets_every_config_of_its_menus_in_each_dtype_that_it_takes(gpu):
    planned = {(probe.op, name, probe.problems[0].dtype) for probe, name in plan_sparse(gpu).checks}
    dtypes = torch.bfloat16, torch.float16
    in_fp8 = {(SCORE, name, torch.float8_e4m3fn) for name in SCORE.menu(gpu)}
    assert planned == {(op, name, dtype) for op in GATED for name in op.menu(gpu) for dtype in dtypes} | in_fp8


def test_every_problem_of_scoring_and_attention_suits_a_hopper_kernel():
    checks = plan_sparse(TYPICAL_GPUS["sm_90"], [SCORE.name, ATTEND.name]).checks
    reached = {probe.problems[0] for probe, name in checks if probe.op.configs[name].hopper}
    assert reached == {problem for problem in PROBLEMS if problem.op in (SCORE, ATTEND)}


@pytest.mark.parametrize("deterministic", [False, True])
def test_fresh_buffers_are_dirty_with_atomics_too(deterministic):
    like = torch.zeros(64)
    with dirty_memory(deterministic):
        assert torch.are_deterministic_algorithms_enabled() == deterministic
        assert all(each.isnan().all() for each in (torch.empty(64), torch.empty_like(like), like.new_empty(64)))
        assert (like.new_empty(64, dtype=torch.int32) == 2**31 - 1).all()


def test_the_inputs_are_what_they_are_called():
    lists = hard_lists(7, 200, 1000, torch.int64, 0)
    valid = (lists >= 0) & (lists < 1000)
    assert (valid[0].all(), len(lists[0].unique()) < 200, valid[1].any()) == (True, True, False)
    assert (valid[4, 64:128].any(), valid[4, 128:].any()) == (False, True)
    assert {-1, 1000} < set(lists[5].tolist())
    assert lists[5].max() >= 2**32
    pages, table = make_cache((2, 96, 8), 8, True, torch.float16, CPU, 0)
    named = (table >= 0) & (table < len(pages))
    assert set(table[~named].tolist()) == {-1, len(pages)}
    assert (pages[table[named]].isfinite().all(), pages[0].isnan().all()) == (True, True)
    usual = usual_lists(5, 20, 50, CPU, 0)
    assert ((usual.diff() > 0).all(), usual.min() >= 0, usual.max() < 50, len(usual.unique(dim=0))) == (1, 1, 1, 5)


@pytest.mark.parametrize("page", [None, 8])
def test_the_truth_in_chunks_is_the_reference_on_the_whole(page):
    call, _, _, *upstream = GradientProblem(2, 5, 32, 30, 3, 12, 8, page).inputs(CPU)
    q, kv = (each.double().requires_grad_() for each in (call.q, call.kv.pages))
    options = {"value_dim": 8, "scale": call.scale, "page_table": call.kv.table, "return_lse": True}
    results = reference.sparse_attention(q, kv, call.indices, **options)
    expected = [*results, *torch.autograd.grad(results, (q, kv), [each.double() for each in upstream])]
    parts = list(chunks(q, 1, 2))
    found = attention_truth(call, parts).exact | attention_truth(call, parts, tuple(upstream)).exact
    for mine, theirs in zip(found.values(), expected, strict=True):
        torch.testing.assert_close(mine.view_as(theirs), theirs)


@pytest.mark.parametrize(
    ("place", "value", "finding"),
    [((0, 0), 0.0, "not -inf"), ((0, 1), -torch.inf, NOT_FINITE), ((1, 0), 1e-30, "not zero"), ((0, 1), 1.0, None)],
)
def test_what_is_hidden_or_unreached_must_be_exact(place, value, finding):
    exact = torch.tensor([[-torch.inf, 1], [0, 0]], dtype=torch.float64)
    result = exact.float()
    result[place] = value
    found = Truth({"x": exact.float()}, {"x": exact}).objection({"x": result})
    assert finding in found if finding else found is None


@pytest.mark.parametrize("deterministic", [False, True])
def test_backward_is_checked_with_atomics_and_without(monkeypatch, deterministic):
    real = dispatch.sparse_backward

    def faulty(call, gradients, *rest):
        found = real(call, gradients, *rest)
        if torch.are_deterministic_algorithms_enabled() == deterministic:
            found.mul_(1.02)
        return found

    monkeypatch.setattr(dispatch, "sparse_backward", faulty)
    probe, name = small(GRADIENT)
    finding = probe.check(name, DEVICE)
    assert (finding.startswith(f"{INACCURATE}: dkv"), "deterministic" in finding) == (True, deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
def test_dkv_must_repeat_only_under_deterministic_algorithms(deterministic):
    exact, runs = torch.ones(1, 4, dtype=torch.float64), iter(range(9))
    truth, gpu = Truth({"dkv": exact.float()}, {"dkv": exact}), torch.device("cuda")
    judge = partial(_judge, truth, deterministic)
    finding = repeated(lambda _: {"dkv": exact.float() + next(runs) * 2**-23}, None, judge, None, gpu, deterministic)
    assert (finding or "").startswith(NOT_REPEATED) == deterministic
