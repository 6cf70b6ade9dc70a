"""The Hopper kernels for FP8 activations on a GPU. test_layer.py runs there too, with the automatic configs."""

import pytest
import torch
from fp8_cases import EXACT, GPT_OSS, assert_every_code_is_exact, assert_packs_as_torch, spread_scales
from hopper_cases import LAYOUTS, MENU, forced, launched, needs_hopper, with_counts  # noqa: F401
from moe_cases import assert_accurate_in_fp8, assert_same_bits, assert_zero_b_changes_no_bit, make_case

pytestmark = needs_hopper

FORMATS = ["fp8", "mxfp4"]
SHORT, WIDE, REPACKED = (forced(MENU[f"hopper-fp8-{name}"]) for name in ("16", "128", "repack"))


def test_tokens_are_packed_to_the_plain_paths_bytes():
    assert_packs_as_torch("cuda")


@pytest.mark.parametrize("config", [SHORT, REPACKED], ids=["short", "repacked"])
@pytest.mark.parametrize("weights", EXACT.values(), ids=EXACT)
def test_every_code_is_multiplied_exactly_in_both_passes(weights, config):
    assert_every_code_is_exact(*weights, "cuda", config)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("format", FORMATS)
def test_experts_of_every_size_and_the_tiling_changes_no_bit(format):
    case = with_counts([*range(0, 300, 7), 4500], 1056, 640, format=format, fp8=True)
    assert_accurate_in_fp8(ours := case.run(config=WIDE), case)
    assert_same_bits(case.run(config=SHORT), ours)
    assert_same_bits(case.run(config=REPACKED), ours)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(
    ("format", "inner", "layout"),
    [
        ("mxfp4", 544, GPT_OSS),
        ("fp8", 640, LAYOUTS["softcap-pair"]),
        ("fp8", 544, LAYOUTS["ungated"]),
        ("fp8", 544, {}),
    ],
    ids=["gpt-oss", "pair", "ungated", "a split block"],
)
def test_lora_and_layouts(format, inner, layout):
    case = make_case(3001, 1056, inner, 13, 2, ranks=(16, 80), format=format, fp8=True, **layout)
    case.indices[case.indices == 1] = -1
    spread_scales(case)
    assert_accurate_in_fp8(ours := case.run(config=REPACKED), case)
    assert_same_bits(case.run(config=SHORT), ours)
    assert_same_bits(case.run(config=WIDE), ours)
    assert_zero_b_changes_no_bit(case, config=WIDE)
    assert_zero_b_changes_no_bit(case, config=REPACKED)


@pytest.mark.parametrize("config", [SHORT, WIDE, REPACKED], ids=["short", "wide", "repacked"])
@pytest.mark.parametrize("format", FORMATS)
def test_repeats_beside_a_busy_stream(format, config):
    case = make_case(3001, 1056, 640, 24, 2, format=format, fp8=True)
    noise, side = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    first = case.run(config=config)
    for turn in range(100):
        with torch.cuda.stream(side):
            noise @ noise + noise
        case.upstream.neg_(), case.tensors["x"].neg_()  # So that what the last call left in a buffer is wrong.
        results = case.run(config=config)
        if turn % 2:
            assert_same_bits(results, first)
