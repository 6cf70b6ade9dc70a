"""The Hopper kernels for quantized matrices on a GPU. test_layer.py runs there too, with the automatic configs."""

from dataclasses import replace

import pytest
import torch
from hopper_cases import LAYOUTS, MENU, forced, launched, needs_hopper, with_counts  # noqa: F401
from moe_cases import assert_hopper_decodes, assert_same_bits, assert_zero_b_changes_no_bit, check, make_case

from sparsemesh import MoEConfig, fused_moe

pytestmark = needs_hopper

FORMATS = ["fp8", "mxfp4", "int4", "nf4"]
SHORT, TALL = forced(MENU["hopper-16"]), forced(MENU["hopper-tall"])


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_decoded_under_scales_far_apart(format):
    assert_hopper_decodes(format, "cuda", SHORT)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("format", FORMATS)
def test_experts_of_every_size_and_the_tiling_changes_no_bit(format):
    case = with_counts([*range(0, 300, 7), 4500], 1056, 544).quantize(format)
    assert_same_bits(case.run(config=SHORT), check(case, config=TALL))


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(
    ("format", "block", "layout"),
    [
        ("mxfp4", 32, "gpt-oss"),
        ("fp8", 32, "pair"),
        ("int4", 128, "ungated"),
        ("fp8", 128, "clamp-after"),
        ("nf4", 64, "softcap-pair"),
    ],
)
def test_lora_and_layouts(format, block, layout):
    case = make_case(3001, 1056, 544, 13, 2, ranks=(16, 80), **LAYOUTS[layout]).quantize(format, block)
    case.indices[case.indices == 1] = -1
    check(case, config=TALL)
    assert_zero_b_changes_no_bit(case, config=TALL)


@pytest.mark.parametrize("format", FORMATS)
def test_triton_is_right_in_bfloat16(format):
    case = make_case(301, 1056, 544, 13, 2).quantize(format)
    on_triton = MoEConfig(replace(SHORT.forward, hopper=None), replace(SHORT.backward, hopper=None))
    ours, on_hopper = check(case, config=on_triton), case.run(config=SHORT)
    torch.testing.assert_close(ours["out"], on_hopper["out"], atol=0.05, rtol=0.05)


@pytest.mark.parametrize("config", [SHORT, TALL], ids=["short", "tall"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_repeats_beside_a_busy_stream(format, config):
    case = make_case(3001, 1056, 544, 24, 2).quantize(format)
    noise, side = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    first = case.run(config=config)
    for turn in range(100):
        with torch.cuda.stream(side):
            noise @ noise + noise
        case.upstream.neg_(), case.tensors["x"].neg_()  # So that what the last call left in a buffer is wrong.
        results = case.run(config=config)
        if turn % 2:
            assert_same_bits(results, first)


def test_a_graph_replays_on_new_tokens_and_nothing_is_expanded():
    case, graph = make_case(16, 1056, 544, 64, 2).quantize("mxfp4"), torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case.run(config=SHORT)
    in_bfloat16 = sum(2 * each.shape.numel() for each in case.quantized.values())
    assert torch.cuda.max_memory_allocated() - before < in_bfloat16 / 10
    with torch.cuda.graph(graph):
        out = case.call(fused_moe, case.tensors, config=SHORT)
    case.tensors["x"].neg_(), case.indices.copy_(case.indices.flip(0))
    graph.replay()
    assert torch.equal(out, case.call(fused_moe, case.tensors, config=SHORT))
