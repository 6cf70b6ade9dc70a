"""Quantized matrices in the layer, on Triton's kernels and in plain PyTorch."""

from dataclasses import replace

import pytest
import torch
from moe_cases import (
    HALF,
    KERNEL_DEVICE,
    assert_accurate,
    assert_same_bits,
    assert_zero_b_changes_no_bit,
    check,
    every_code,
    make_case,
)
from torch.utils.checkpoint import checkpoint

from sparsemesh import QuantizedWeight, fused_moe, quantize
from sparsemesh.moe import reference
from sparsemesh.moe.backends.triton import steps
from sparsemesh.moe.quantized.formats import FORMATS

SCHEMES = [(name, width) for name, each in FORMATS.items() for _, width in each.blocks]
LAYOUTS = {
    "pair": ("fp8", {"pair": True, "bias": True, "inner": 136}),
    "gpt-oss": ("mxfp4", {"interleaved": True, "activation": "gpt_oss", "bias": True, "ranks": (8, 3)}),
    "ungated": ("nf4", {"activation": "relu2", "ranks": (0, 16)}),
    "odd": ("int4", {"width": 37, "inner": 21, "dtype": torch.float32}),
    "odd-pair": ("nf4", {"width": 67, "inner": 29, "pair": True, "ranks": (4, 0)}),
}


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(("format", "block"), SCHEMES)
def test_the_output_and_the_gradients_are_accurate(device, format, block):
    check(make_case(24, 160, 72, 3, device=device).quantize(format, block))


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(("format", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_and_lora(device, format, layout):
    case = make_case(24, experts=3, device=device, **layout).quantize(format)
    case.indices[case.indices == 1] = -1
    check(case)
    if "ranks" in layout:
        assert_zero_b_changes_no_bit(case)


@pytest.mark.parametrize(("format", "expected"), [("int4", [64, 32]), ("fp8", [16, 16])])
def test_a_step_is_long_enough_for_triton_to_sum_nibbles_once_and_in_one_order(monkeypatch, format, expected):
    """Only `mma.sync` shows those faults, so no GEMM runs here."""
    lengths = []
    monkeypatch.setattr(steps, "project", lambda *arguments, forward: lengths.append(arguments[-2].block_k))
    for name in ("project_up", "activation_backward"):
        monkeypatch.setattr(steps, name, lambda *arguments: None)
    make_case(2, 67, 29, 2, device=KERNEL_DEVICE).quantize(format).run()
    assert lengths == expected


def test_each_matrix_has_a_format_of_its_own_and_a_plain_one_learns(device):
    case = make_case(20, experts=2, device=device)
    first = case.quantize("mxfp4", names=["gate_up"])
    assert "down" in check(first)
    assert "gate_up" in check(case.quantize("fp8", names=["down"]))
    check(first.quantize("int4"))


def test_fp8_may_be_transposed_and_have_e8m0_scales(device):
    case = make_case(20, 64, 48, 2, device=device).quantize("fp8", 32)
    for name, each in case.quantized.items():
        scales = each.scales.mT.contiguous().to(torch.float8_e8m0fnu).mT
        case.quantized[name] = QuantizedWeight(each.data.mT.contiguous().mT, scales, "fp8")
    check(case)


@pytest.mark.parametrize(("format", "block"), SCHEMES)
def test_every_code_is_decoded_exactly_under_scales_far_apart(device, format, block):
    assert torch.equal(*every_code(format, block, torch.float32, device))


@pytest.mark.parametrize(("format", "spoil"), [("fp8", lambda w: w.data), ("mxfp4", lambda w: w.scales)])
def test_a_nan_in_a_checkpoint_reaches_its_experts_tokens(device, format, spoil):
    case = make_case(12, experts=3, device=device).quantize(format)
    spoil(case.quantized["down"]).view(torch.uint8)[1, 5, 0] = 255
    assert torch.equal(case.run()["out"].isnan().any(1), (case.indices == 1).any(1))


def test_under_autocast_and_checkpointing_and_compile(device):
    case = make_case(12, experts=2, device=device, dtype=torch.float32, ranks=(4, 8), bias=True).quantize("mxfp4")
    mixed = torch.autocast(device, HALF)
    ours = case.run(mixed(fused_moe))
    assert_accurate(ours, case.run(mixed(reference.fused_moe)), case.double().run(reference.fused_moe))
    assert_same_bits(case.run(lambda *a, **k: checkpoint(mixed(fused_moe), *a, use_reentrant=False, **k)), ours)

    def wrapping(x, indices, weights, gate_up, down, **options):
        down = QuantizedWeight(down.data, down.scales, "mxfp4", down.shape)
        return mixed(fused_moe)(x, indices, weights, gate_up, down, **options)

    torch.compiler.reset()
    assert_same_bits(case.run(torch.compile(wrapping, fullgraph=True, backend="aot_eager")), ours)


def test_backward_keeps_no_decoded_weight(device):
    case = make_case(12, experts=2, device=device)
    assert case.quantize("nf4").kept_bytes(fused_moe) == case.kept_bytes(fused_moe, frozen=["gate_up", "down"])


def spoiled(case, name, change):
    return replace(case, quantized=case.quantized | {name: change(case.quantized[name])})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("gate", lambda w: w.dequantize(HALF), ValueError, r"gate_up\[0\] is a Tensor, and gate_up\[1\] is fp8"),
        ("up", lambda w: quantize(w.dequantize(), "fp8", block=32), ValueError, "quantize both alike"),
        ("down", lambda w: w[:1], ValueError, r"gate_up\[0\] must be \[E, I, H\] = \[1, 48, 64\]"),
        ("down", lambda w: quantize(w.dequantize()[..., :47], "nf4"), ValueError, r"= \[2, 47, 64\]"),
        ("down", lambda w: w.to("meta"), ValueError, "down is on meta"),
        ("down", lambda w: w.data, TypeError, "down must be .* wrap it in a sparsemesh.QuantizedWeight"),
        ("down", lambda w: QuantizedWeight(w.data, w.scales.requires_grad_(), "fp8"), ValueError, "down is quantized"),
    ],
)
def test_a_matrix_that_does_not_fit_is_refused_by_name(name, change, error, message):
    with pytest.raises(error, match=message):
        spoiled(make_case(4, experts=2, pair=True).quantize("fp8"), name, change).run()
