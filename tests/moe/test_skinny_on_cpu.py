"""The skinny kernels' own source on the CPU. Each layer takes seconds to build, so test_skinny.py has the rest."""

from dataclasses import replace
from functools import partial

import cuda_on_cpu
import pytest
import torch
from moe_cases import assert_same_bits
from moe_on_cpu import edited, needs_emulator  # noqa: F401
from skinny_cases import PIPELINE, SKINNY, case_for, forward

from sparsemesh.moe.backends.hopper import gemms

pytestmark = needs_emulator


@pytest.mark.parametrize("name", ["default", "gpt-oss", "mxfp4", "int4-128-ungated", "fp8"])
def test_they_have_the_bits_of_the_pipeline(name):
    case = case_for(name)
    assert_same_bits(forward(case, SKINNY), forward(case, PIPELINE))


def test_more_slots_and_more_experts_than_a_warp_reads_at_once():
    case = case_for("default", [*[0] * 126, 2, 0, 125])
    case.tensors = {name: each[..., :8] if name in ("x", "gate_up") else each for name, each in case.tensors.items()}
    case.tensors["down"] = case.tensors["down"][:, :8]
    assert_same_bits(forward(case, SKINNY), forward(case, PIPELINE))


def test_triton_rounds_where_they_do():
    """Every sum of a GEMM is exact here, since the interpreter takes them in another order than a GPU."""
    case = case_for("float16-ungated", [3, 5])
    for name in ("x", "gate_up", "gate_up_bias"):
        case.tensors[name] = (case.tensors[name] * 128).round() / 128
    case.tensors["down"] = torch.eye(72, 136, dtype=torch.float16).repeat(2, 1, 1)
    assert_same_bits(forward(case, replace(SKINNY, hopper=None)), forward(case, SKINNY))


OMISSIONS = {
    "one group of copies": ("wait_for_copies<STAGES - 2>();", "wait_for_copies<STAGES - 1>();"),
    "the barrier of a stage": ("__syncthreads();  // This", "//"),
}


@pytest.mark.parametrize("change", OMISSIONS.values(), ids=OMISSIONS)
def test_hostile_orders_catch_what_is_omitted(edited, tmp_path, change):  # noqa: F811
    out = partial(forward, case_for("default", [1, 0]), SKINNY)
    expected = out()["out"]
    edited["skinny_up"] = cuda_on_cpu.edited_copy(gemms._FOLDER, tmp_path / "hopper", change)
    assert not torch.equal(out()["out"], expected)
