"""The Hopper kernels for quantized matrices on the CPU, with the threads in hostile orders.

Each format, layout and tiling takes seconds to build, so each test takes several unusual things at once.
"""

from functools import partial

import cuda_on_cpu
import pytest
import torch
from hopper_cases import LAYOUTS, MENU, forced
from moe_cases import assert_hopper_decodes, assert_same_bits, assert_zero_b_changes_no_bit, check
from moe_on_cpu import case_of, edited, in_chunks, needs_emulator, plain_thin_gemms  # noqa: F401

from sparsemesh import HopperConfig, QuantizedWeight, fused_moe
from sparsemesh.moe.backends.hopper import gemms

pytestmark = needs_emulator

SHORT, TALL = forced(MENU["hopper-16"]), forced(HopperConfig(16, tall=True))
TALLER = forced(HopperConfig(48, tall=True))
GPT_OSS = LAYOUTS["gpt-oss"] | {"transposed": False}


@pytest.mark.parametrize(
    ("format", "block", "sizes", "layout"),
    [
        ("mxfp4", 32, (352, 288), {}),
        ("int4", 32, (288, 96), LAYOUTS["softcap-pair"]),
        ("int4", 128, (64, 544), LAYOUTS["ungated"]),
        ("nf4", 64, (288, 160), {}),
        ("fp8", 128, (288, 160), {}),
    ],
)
def test_formats_and_sizes_that_no_block_divides(format, block, sizes, layout):
    case = case_of([33, 0, 3], *sizes, **layout).quantize(format, block)
    assert_same_bits(check(case, config=SHORT), case.run(config=TALL))


def test_every_width_and_more_tiles_than_the_queue_holds():
    check(case_of([*range(1, 100, 15), *[0] * 30, 2, 1500], 64, 32).quantize("mxfp4"), config=TALLER)


@pytest.mark.usefixtures("plain_thin_gemms")
@pytest.mark.parametrize(("format", "layout"), [("mxfp4", GPT_OSS), ("fp8", LAYOUTS["pair"])], ids=["gpt-oss", "pair"])
def test_lora_comes_through_the_slabs(format, layout):
    case = case_of([17, 12], 288, 96, ranks=(80, 5), **layout).quantize(format, 32)
    for name, each in case.quantized.items() if format == "fp8" else ():
        case.quantized[name] = QuantizedWeight(each.data, each.scales.to(torch.float8_e8m0fnu), format)
    check(case, config=TALL)
    assert_zero_b_changes_no_bit(case, config=TALL)


@pytest.mark.parametrize("format", ["mxfp4", "int4", "nf4", "fp8"])
def test_every_code_is_decoded_under_scales_far_apart(format):
    assert_hopper_decodes(format, "cpu", SHORT)


def test_a_bad_scale_spoils_only_its_own_expert():
    """Rows of scales are copied in aligned pieces, which here take in the next row's and the next expert's."""
    case = case_of([5, 6, 7], 352, 288).quantize("mxfp4")
    case.indices[:, 1] = -1
    clean = case.run(config=SHORT)
    for each in case.quantized.values():
        each.scales[1] = 255
    results, spoiled = case.run(config=SHORT), case.indices[:, 0] == 1
    assert results["out"][spoiled].isnan().all()
    assert all(torch.equal(results[name][~spoiled], clean[name][~spoiled]) for name in ("out", "x"))


def test_a_chunk_permutes_its_own_tokens():
    case = case_of([20, 1, 0, 9], 64, 32).quantize("mxfp4")
    assert_same_bits(in_chunks(case, 3, SHORT), in_chunks(case, 1, SHORT))


OMISSIONS = {
    "the wait for an empty slab": ("slab_empty[state.stage].wait(state.phase - 1);", ""),
    "the wait for a stage's MMAs": ("wgmma_wait(), arrive_in<CLUSTER>", "arrive_in<CLUSTER>"),
}


@pytest.mark.parametrize("change", OMISSIONS.values(), ids=OMISSIONS)
def test_hostile_orders_catch_what_is_omitted(edited, tmp_path, change):  # noqa: F811
    case = case_of([17, 3], 1376, 32).quantize("mxfp4")
    forward = partial(case.call, fused_moe, case.tensors, config=SHORT)
    expected = forward()
    edited["up"] = cuda_on_cpu.edited_copy(gemms._FOLDER, tmp_path / "hopper", change)
    with pytest.raises((AssertionError, cuda_on_cpu.KernelError), match=r"not equal|mbarrier|arrivals|deadlock"):
        [torch.testing.assert_close(forward(), expected, rtol=0, atol=0) for _ in range(16)]
