"""FP8 activations in `fused_moe` and `MoE`, on Triton's kernels and in plain PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from fp8_cases import assert_faults_stay_in_their_token
from moe_cases import (
    HALF,
    KERNEL_DEVICE,
    assert_accurate_in_fp8,
    assert_same_bits,
    assert_zero_b_changes_no_bit,
    make_case,
)
from tables import H100
from torch.utils.checkpoint import checkpoint

from sparsemesh import MoE, MoEConfig, QuantizedWeight, fused_moe, quantize
from sparsemesh.moe import dispatch, reference
from sparsemesh.moe.activation import KINDS
from sparsemesh.moe.backends.triton import activation_backward, fp8, quantized, up
from sparsemesh.moe.menu import BACKWARD, FORWARD

LAYOUTS = {
    "whole-blocks": {"format": "fp8", "inner": 128, "bias": True, "ranks": (8, 3)},
    "ragged-pair": {"format": "fp8", "inner": 136, "pair": True},
    "gpt-oss": {"format": "mxfp4", "inner": 160, "interleaved": True, "activation": "gpt_oss", "bias": True},
    "ungated": {"format": "fp8", "block": 32, "scale_dtype": torch.uint8, "activation": "relu2"},
    "odd": {"format": "mxfp4", "width": 37, "inner": 21, "pair": True, "dtype": torch.float32, "ranks": (3, 0)},
}


def in_fp8(device=KERNEL_DEVICE, tokens=12, **layout):
    return make_case(tokens, **{"width": 160, "experts": 2, "format": "fp8"} | layout, device=device, fp8=True)


def forward(case, **options):
    with torch.no_grad():
        return case.call(fused_moe, case.tensors, **options)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_output_and_the_gradients_are_accurate_and_rounded_as_the_references(device, layout):
    """In bfloat16 many values fall on the other side of a tie, and among 12 tokens one large one can outweigh all."""
    case = in_fp8(device, 96 if HALF is torch.bfloat16 else 12, **layout)
    case.indices[::5, 0] = -1
    assert_accurate_in_fp8(case.run(), case)


@pytest.mark.parametrize("kind", KINDS)
def test_in_float64_every_activation_has_the_references_values(kind):
    """The two gradients that are left out take the activation as it was before its rounding."""
    case = in_fp8("cpu", dtype=torch.float64, activation=kind, bias=True, ranks=(2, 3), inner=136)
    frozen = "weights", "down_a"
    torch.testing.assert_close(case.run(frozen=frozen), case.run(reference.fused_moe, frozen), rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("dirty_memory")
def test_where_the_rounding_runs_changes_no_bit(monkeypatch):
    case, apart = in_fp8(inner=128), []
    tiles = FORWARD.configs["fp8-32"], BACKWARD.configs["fp8-16"]
    for module in (up, activation_backward):
        monkeypatch.setattr(module, "pack_rows", lambda *given, real=module.pack_rows: apart.append(real(*given)))
    fused = case.run(config=MoEConfig(*(replace(each, gather_once=True) for each in tiles)))
    assert len(apart) == 0
    for module in (up, activation_backward):
        monkeypatch.setattr(module, "fills_blocks", lambda *_: False)
    assert_same_bits(case.run(config=MoEConfig(*tiles)), fused)
    assert len(apart) == 2


@pytest.mark.parametrize("has_fp8", [True, False])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_every_code_is_multiplied_exactly_with_and_without_fp8_units(monkeypatch, format, has_fp8):
    """Unit vectors pass through the first matrix and relu2. MXFP4's scales in a row are 2**26 apart."""
    if not has_fp8:
        for module in (fp8, quantized):
            monkeypatch.setattr(module, "has_fp8_mma", lambda gpu: False)
    eye, like = torch.eye(64, device=KERNEL_DEVICE), quantize(torch.ones(1, 64, 64, device=KERNEL_DEVICE), format)
    codes = torch.arange(like.data.numel(), device=KERNEL_DEVICE).mul(7).remainder(257).to(torch.uint8)
    if format == "fp8":
        codes[codes % 128 == 127] = 0
    else:
        like.scales[..., 0], like.scales[..., 1] = 101, 127
    down = QuantizedWeight(codes.view(like.data.dtype).view_as(like.data), like.scales, format)
    arguments = eye, eye[:, :1].long() * 0, eye[:, :1] * 0 + 1, quantize(eye[None], "mxfp4"), down
    assert torch.equal(fused_moe(*arguments, activation="relu2", fp8=True), down.dequantize(torch.float32)[0].T)
    if not has_fp8:
        down.data.view(torch.uint8)[0, 5, 0], down.scales[0, 5 % down.scales.shape[1], 0] = 255, 255
        assert fused_moe(*arguments, activation="relu2", fp8=True).isnan().all(0).nonzero().tolist() == [[5]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zeros_an_outlier_nan_and_infinity_stay_in_their_token(device):
    assert_faults_stay_in_their_token(in_fp8(device))


def test_a_new_adapter_and_a_smaller_batch_change_no_bit():
    case = in_fp8(format="mxfp4", ranks=(4, 8), width=64)
    assert_zero_b_changes_no_bit(case)
    assert torch.equal(forward(case.of_tokens(torch.arange(3))), forward(case)[:3])


@pytest.mark.usefixtures("plain_cpu")
def test_under_autocast_and_checkpointing_and_compile():
    case, mixed = in_fp8("cpu", dtype=torch.float32, ranks=(4, 8), bias=True), torch.autocast("cpu")(fused_moe)
    ours, cast = case.run(mixed), {name: each.bfloat16() for name, each in case.tensors.items() if name != "weights"}
    assert torch.equal(ours["out"], forward(replace(case, tensors=case.tensors | cast)))
    assert_same_bits(case.run(lambda *a, **k: checkpoint(mixed, *a, use_reentrant=False, **k)), ours)
    torch.compiler.reset()
    assert_same_bits(case.run(torch.compile(mixed, fullgraph=True, backend="aot_eager")), ours)


@pytest.mark.parametrize(
    ("layout", "backends"),
    [
        ({"inner": 128}, "HH"),
        ({"inner": 160}, "HH"),
        ({"inner": 160, "pair": True}, "HT"),
        ({"inner": 160, "interleaved": True}, "HH"),
        ({"inner": 128, "block": 32}, "TT"),
        ({"inner": 128, "dtype": torch.float16}, "TT"),
    ],
    ids=str,
)
def test_which_passes_the_hopper_kernels_take(monkeypatch, layout, backends):
    monkeypatch.setattr(dispatch, "hopper_runs", lambda *_: True)
    case = in_fp8("meta", **{"dtype": torch.bfloat16, "width": 128} | layout)
    given = case.arguments()[2].to(case.upstream.dtype), dispatch.Routing(*[case.indices] * 3), dispatch.WHOLE, H100
    kinds = [dispatch.launch(type, *given, op.configs["hopper-fp8-16"]) for op in (FORWARD, BACKWARD)]
    assert "".join(kind.__name__[0] for kind in kinds) == backends


def test_other_weights_are_refused_by_name():
    case = make_case(2, dtype=HALF)
    with pytest.raises(ValueError, match="fp8=True needs both matrices in fp8 or mxfp4, and gate_up is not quantized"):
        case.run(fp8=True)
    with pytest.raises(ValueError, match="down is nf4"):
        case.quantize("nf4", names=["down"]).quantize("fp8").run(fp8=True)
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        case.quantize("fp8").run(fp8=0)


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_the_module_is_quantized_in_place_and_casts_saves_and_loads(format):
    torch.manual_seed(0)
    plain, x = MoE(48, 37, 3, 2, bias=True), torch.randn(5, 48, dtype=torch.bfloat16)
    layer = copy.deepcopy(plain).quantize(format, fp8=True).bfloat16()
    choice, matrices = layer.router(x), (quantize(each, format) for each in (plain.gate_up, plain.down))
    biases = {"gate_up_bias": layer.gate_up_bias, "down_bias": layer.down_bias}
    assert torch.equal(layer(x), fused_moe(x, choice.indices, choice.weights, *matrices, **biases, fp8=True))
    layer(x).sum().backward()
    assert {name for name, each in layer.named_parameters() if each.grad is not None} == {"router.weight", *biases}

    fresh = MoE(48, 37, 3, 2, bias=True, device="meta").quantize(format, fp8=True)
    fresh.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(fresh(x), layer(x))
    assert f"intermediate_size=37, num_experts=3, activation='swiglu', {format=}, fp8=True" in repr(fresh)
    fresh.fp8 = False
    assert not torch.equal(fresh(x), layer(x))

    with pytest.raises(ValueError, match=r"load it before \.quantize"):
        layer.load_state_dict(plain.state_dict(), strict=False)
    with pytest.raises(ValueError, match=r"gate_up quantized.*call \.quantize"):
        plain.load_state_dict(layer.state_dict(), strict=False)
    assert plain.gate_up.abs().max() < 1
    with pytest.raises(ValueError, match="already"):
        layer.quantize(format)
    with pytest.raises(ValueError, match="format must be 'fp8' or 'mxfp4'"):
        plain.quantize("nf4")
    with pytest.raises(RuntimeError, match="cannot be drawn again"):
        layer.reset_parameters()
