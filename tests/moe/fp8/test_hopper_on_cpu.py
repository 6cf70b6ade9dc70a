"""The Hopper kernels for FP8 activations on the CPU, with the threads in hostile orders.

Each format, layout and tiling takes seconds to build, so each test takes several unusual things at once.
"""

from functools import partial

import cuda_on_cpu
import pytest
import torch
from fp8_cases import (
    EXACT,
    GPT_OSS,
    assert_every_code_is_exact,
    assert_faults_stay_in_their_token,
    assert_packs_as_torch,
    spread_scales,
)
from hopper_cases import LAYOUTS, forced
from moe_cases import assert_accurate_in_fp8, assert_same_bits, assert_zero_b_changes_no_bit
from moe_on_cpu import case_of, edited, in_chunks, needs_emulator, plain_thin_gemms  # noqa: F401

from sparsemesh import HopperConfig, fused_moe
from sparsemesh.moe.backends.hopper import gemms

pytestmark = needs_emulator

SHORT, WIDE = (forced(HopperConfig(rows, 1)) for rows in (16, 128))
REPACKED = forced(HopperConfig(repacks=True))


def checked(case, config):
    assert_accurate_in_fp8(ours := case.run(config=config), case)
    return ours


def test_every_width_short_blocks_and_more_tiles_than_the_queue_holds():
    case = case_of([*range(1, 200, 16), *[0] * 30, 2, 1700], 160, 32, format="fp8", fp8=True, **LAYOUTS["ungated"])
    checked(case, WIDE)


@pytest.mark.usefixtures("plain_thin_gemms")
def test_full_tiles_swap_the_operands_and_change_no_bit():
    case = case_of([270, 0, 170], 288, 192, ranks=(80, 5), format="fp8", fp8=True, bias=True)
    assert torch.equal(*(case.call(fused_moe, case.tensors, config=each) for each in (WIDE, SHORT)))


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_halves_that_begin_within_a_block_of_scales(format):
    """Backward packs the pre-activation's gradient afterwards, and a chunk only its own rows."""
    case = case_of([33, 0, 3], 288, 160, format=format, fp8=True)
    assert_same_bits(case.run(config=REPACKED), checked(case, SHORT))
    assert_same_bits(in_chunks(case, 3, SHORT), in_chunks(case, 1, SHORT))


@pytest.mark.usefixtures("plain_thin_gemms")
@pytest.mark.parametrize(
    ("format", "sizes", "layout"),
    [
        ("mxfp4", (416, 288), GPT_OSS),
        ("mxfp4", (96, 384), LAYOUTS["pair"]),
        ("fp8", (288, 384), LAYOUTS["pair"] | {"scale_dtype": torch.uint8}),
    ],
    ids=["gpt-oss", "mxfp4 pair", "fp8 pair"],
)
def test_layouts_with_lora_and_a_repacked_matrix_changes_no_bit(format, sizes, layout):
    case = case_of([170, 0, 12], *sizes, ranks=(80, 5), format=format, fp8=True, **layout)
    spread_scales(case)
    assert_same_bits(case.run(config=REPACKED), ours := checked(case, SHORT))
    assert torch.equal(case.call(fused_moe, case.tensors, config=WIDE), ours["out"])
    assert_zero_b_changes_no_bit(case, config=SHORT)


@pytest.mark.parametrize("weights", EXACT.values(), ids=EXACT)
def test_every_code_is_multiplied_exactly_in_both_passes(weights):
    assert_every_code_is_exact(*weights, "cpu", SHORT)


def test_a_chunk_permutes_its_own_packed_tokens():
    case = case_of([20, 1, 0, 9], 160, 160, format="mxfp4", fp8=True, activation="relu2")
    assert_same_bits(found := in_chunks(case, 3, SHORT), in_chunks(case, 1, SHORT))
    case.tensors["weights"].fill_(1)
    is_alone = (case.indices >= 0).sum(1) == 1
    out, slots = case.call(fused_moe, case.tensors, config=SHORT), is_alone[:, None].expand(-1, 2)[case.indices >= 0]
    assert is_alone.any()
    assert torch.equal(out[is_alone], found["results"][slots])


def test_tokens_are_packed_to_the_plain_paths_bytes():
    assert_packs_as_torch("cpu")


def test_zeros_an_outlier_nan_and_infinity_stay_in_their_token():
    assert_faults_stay_in_their_token(
        case_of([9, 13], 160, 32, format="fp8", fp8=True, activation="relu2"), config=SHORT
    )


OMISSIONS = {
    "the slab's arrivals at its stage's barrier": (" + StagesOf<Gemm>::ONE_RING * SLAB_ARRIVALS", ""),
    "the scales' wait for an empty stage": (
        "      shared.empty[state.stage].wait(state.phase - 1);\n      store(",
        "store(",
    ),
}


@pytest.mark.parametrize("change", OMISSIONS.values(), ids=OMISSIONS)
def test_hostile_orders_catch_what_is_omitted(edited, tmp_path, change):  # noqa: F811
    case = case_of([27, 3], 32, 2400, format="mxfp4", fp8=True)
    forward = partial(case.call, fused_moe, case.tensors, config=SHORT)
    expected = forward()
    edited["project"] = cuda_on_cpu.edited_copy(gemms._FOLDER, tmp_path / "hopper", change)
    with pytest.raises((AssertionError, cuda_on_cpu.KernelError), match=r"not equal|mbarrier|arrivals|deadlock"):
        [torch.testing.assert_close(forward(), expected, rtol=0, atol=0) for _ in range(16)]
