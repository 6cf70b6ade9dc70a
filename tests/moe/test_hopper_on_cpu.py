"""The Hopper kernels' own source on the CPU, with the threads in hostile orders.

Each layout and tiling takes seconds to build, so most tests share the usual one. test_hopper.py has them all.
"""

from functools import partial

import cuda_on_cpu
import pytest
import torch
from hopper_cases import LAYOUTS, MENU, forced
from moe_cases import assert_same_bits, check
from moe_on_cpu import case_of, edited, in_chunks, needs_emulator, plain_thin_gemms  # noqa: F401

from sparsemesh import fused_moe
from sparsemesh.moe.backends.hopper import gemms

pytestmark = needs_emulator

USUAL = forced(MENU["hopper-2x128"])


@pytest.mark.parametrize(
    ("layout", "name"), [("default", "hopper-2x128"), ("softcap-pair", "hopper-2x128"), ("gpt-oss", "hopper-16")]
)
def test_layouts(layout, name):
    results = check(case_of([70, 0, 3, 260], 264, 136, **LAYOUTS[layout]), config=forced(MENU[name]))
    assert not results["down"][1].any()


@pytest.mark.parametrize(
    ("layout", "ranks", "name"), [("clamp-after", (16, 80), "hopper-2x128"), ("gpt-oss", (64, 5), "hopper-16")]
)
@pytest.mark.usefixtures("plain_thin_gemms")
def test_lora_is_further_steps_of_k(layout, ranks, name):
    case = case_of([70, 0, 3, 260], 264, 136, ranks=ranks, **LAYOUTS[layout])
    check(case, frozen=["gate_up", "down"], config=forced(MENU[name]))


def test_experts_of_every_size():
    """That is every MMA width, every short first K tile, more tiles than the queue holds, and two warps' experts."""
    check(case_of([*range(1, 257, 15), *[0] * 15, 2, 1100], 72, 8), config=USUAL)


def test_a_weight_gradient_with_several_bands_of_tiles():
    check(case_of([9, 20], 1288, 136), config=USUAL)


def test_a_nan_stays_with_its_expert_and_the_order_of_the_threads_changes_no_bit():
    case = case_of([70, 3, 129], 72, 40)
    case.indices[:, 1] = -1
    clean, spoiled = case.run(config=USUAL), case.indices[:, 0] == 1
    case.tensors["x"][spoiled] = case.upstream[spoiled] = torch.nan
    results = case.run(config=USUAL)
    assert results["gate_up"][1].isnan().all()
    for key, result in results.items():
        others = ~spoiled if len(result) == len(spoiled) else [0, 2]
        assert torch.equal(result[others], clean[key][others]), key


def test_each_gradient_alone():
    case = case_of([70, 3], 72, 40)
    together = case.run(config=USUAL)
    for name in ("x", "gate_up", "down"):  # Alone, the weights' is summed in Triton's interpreter, which misrounds.
        assert torch.equal(case.run(frozen=case.tensors.keys() - {name}, config=USUAL)[name], together[name]), name


def test_a_chunk_fills_its_own_rows_and_no_others():
    case = case_of([70, 1, 0, 300], 72, 40)
    assert_same_bits(in_chunks(case, 3, USUAL), in_chunks(case, 1, USUAL))


OMISSIONS = {
    "the TMA producer's wait for an empty stage": (
        "shared.empty[state.stage].wait(state.phase - 1);\n      shared.full", "shared.full",
    ),
    "the gather producers' wait for an empty stage": (
        "shared.empty[state.stage].wait(state.phase - 1);\n        gatherer", "gatherer",
    ),
    "the wait for the epilogue": ("    wait_for_staging();\n    release();", "release();"),
    "the test whether it has done": ("else if (!staging_is_free()) return;", ""),
    "the last sync of the cluster": ("sync_cluster();  //", "//"),
}  # fmt: skip


@pytest.mark.parametrize("change", OMISSIONS.values(), ids=OMISSIONS)
def test_hostile_orders_catch_what_is_omitted(edited, tmp_path, change):  # noqa: F811
    case = case_of([260, 250], 328, 8)
    forward = partial(case.call, fused_moe, case.tensors, config=USUAL)
    expected = forward()
    edited["up"] = cuda_on_cpu.edited_copy(gemms._FOLDER, tmp_path / "hopper", change)
    with pytest.raises((AssertionError, cuda_on_cpu.KernelError), match=r"not equal|mbarrier|arrivals|deadlock|exited"):
        [torch.testing.assert_close(forward(), expected, rtol=0, atol=0) for _ in range(16)]
