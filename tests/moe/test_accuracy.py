"""Both paths against float64, over layouts, activations, shapes and routings."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from moe_cases import (
    BOUNDED,
    FLOAT16_SCALES,
    HALF,
    KERNEL_DEVICE,
    assert_accurate,
    assert_same_bits,
    check,
    make_case,
    rescaled,
)

from sparsemesh import Activation, BackwardConfig, ForwardConfig, MoEConfig, Tile, fused_moe
from sparsemesh.core.backends import path_for
from sparsemesh.moe import reference
from sparsemesh.moe.activation import KINDS

pytestmark = pytest.mark.usefixtures("dirty_memory")

LAYOUTS = {
    "default": {},
    "pair": {"pair": True},
    "transposed": {"transposed": True},
    "transposed-pair": {"transposed": True, "pair": True},
    "interleaved": {"interleaved": True},
    "gpt-oss": {"interleaved": True, "transposed": True, "activation": "gpt_oss"},
    "ungated": {"activation": "relu2"},
}


def test_these_tests_reach_the_kernels():
    assert path_for(torch.device(KERNEL_DEVICE), HALF).kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(device, dtype):
    check(make_case(300, 128, 96, dtype=dtype, device=device, bias=True))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("width", "inner"), [(80, 136), (67, 45)], ids=["aligned", "odd"])
def test_layouts(device, layout, width, inner):
    check(make_case(150, width, inner, device=device, bias=True, **LAYOUTS[layout]))


@pytest.mark.parametrize(
    "activation",
    [
        *KINDS,
        Activation("swiglu", limit=1),
        Activation("gpt_oss", 0.75, 1.25),
        Activation("silu", alpha=2),
        *BOUNDED.values(),
    ],
    ids=str,
)
def test_activations(device, activation):
    """In bfloat16 the worst row is one whose value rounded across a limit, and on the CPU that differs by machine."""
    check(make_case(top_k=4, device=device, activation=activation, dtype=torch.float16 if device == "cpu" else HALF))


@pytest.mark.parametrize("caps", [(0.7, 1.3), (1e4, 1e30)], ids=["tight", "far"])
def test_soft_caps_keep_the_precision_of_float32(caps):
    check(make_case(dtype=torch.float32, activation=Activation("swiglu_softcap", caps[0], up_limit=caps[1])))


@pytest.mark.parametrize("name", BOUNDED)
def test_bounded_activations_with_lora_on_quantized_matrices(device, name):
    """In 16 bits, a value that rounds across the clamp in ours alone would outweigh all else in so few tokens."""
    case = make_case(40, 64, 32, 3, dtype=torch.float32, device=device, activation=BOUNDED[name], ranks=(4, 4))
    check(case.quantize("int4"))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 64, 48, 5, 2),
        (40, 1, 1, 1, 1),
        (33, 300, 7, 3, 3),
        (33, 8, 300, 2, 1),
        (30, 16, 16, 140, 11),
        (700, 32, 16, 3, 2),
    ],
    ids=str,
)
def test_shapes(device, shape):
    check(make_case(*shape, device=device))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(20, 150), st.integers(9, 90), st.integers(9, 90), st.integers(2, 9), st.sampled_from(list(LAYOUTS)))
def test_any_shape(tokens, width, inner, experts, layout):
    check(make_case(tokens, width, inner, experts, **LAYOUTS[layout]))


@pytest.mark.parametrize("layout", ["default", "pair", "gpt-oss", "ungated"])
@pytest.mark.parametrize("several", [False, True], ids=["one-tile", "persistent-sliced"])
@pytest.mark.parametrize("gather_once", [False, True], ids=["gather-in-load", "gather-once"])
def test_forced_configs(layout, several, gather_once):
    tile = Tile(64, 64, 32, slices=2 if several else 1, persistent=several)
    short = Tile(32, 64, 32, persistent=several)
    forward = ForwardConfig(tile, short, gather_once=gather_once)
    config = MoEConfig(forward, BackwardConfig(tile, short, tile, gather_once=gather_once))
    check(make_case(170, 136, 72, 3, bias=True, **LAYOUTS[layout]), config=config)


def test_more_row_blocks_than_one_band():
    tile = Tile(16, 32, 32, persistent=True)
    check(make_case(90, 160, 40, 2), config=MoEConfig(ForwardConfig(tile, tile), BackwardConfig(tile, tile, tile)))


def test_float32_routing_weights_and_int32_indices(device):
    case = make_case(device=device)
    case.tensors["weights"], case.indices = case.tensors["weights"].float(), case.indices.int()
    assert check(case)["weights"].dtype == torch.float32


def test_a_scaled_float16_loss_overflows_no_sooner_than_in_pytorch(device):
    check(rescaled(make_case(dtype=torch.float16, device=device), upstream=8192, x=0.1, weights=1 / 32, down=3))


@pytest.mark.parametrize("scales", FLOAT16_SCALES, ids=str)
@pytest.mark.parametrize("gather_once", [False, True], ids=["gather-in-load", "gather-once"])
def test_float16_holds_where_activation_times_routing_weight_leaves_its_range(device, gather_once, scales):
    tile = Tile(32, 64, 32)
    case = make_case(dtype=torch.float16, device=device)
    case.indices[::5, 0] = -1
    check(rescaled(case, **scales), config=MoEConfig(None, BackwardConfig(tile, tile, tile, gather_once=gather_once)))


def test_every_token_on_one_expert_leaves_exact_zeros_on_the_rest(device):
    case = make_case(300, device=device, bias=True)
    case.indices = torch.full_like(case.indices, 3)
    results = check(case)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        assert not results[name][[0, 1, 2, 4]].any()


@pytest.mark.parametrize("outside", [-1, 5, -(2**40), 2**32 + 1])
def test_no_expert_adds_exact_zeros(device, outside):
    case = make_case(device=device, bias=True)
    case.indices[::3, 1] = outside
    case.indices[4] = outside
    results = check(case)
    assert not results["weights"][case.indices == outside].any()
    assert not results["out"][4].any()
    assert not results["x"][4].any()

    case.tensors["weights"][case.indices == outside] = torch.nan
    case.tensors["x"][4] = case.upstream[4] = torch.nan
    assert_same_bits(case.run(), results)


def test_no_token_has_an_expert(device):
    case = make_case(device=device, bias=True)
    case.indices.fill_(-1)
    assert not any(result.any() for result in case.run().values())


def test_a_nan_stays_with_its_token_and_its_experts(device):
    # On some CPUs, torch's own 16-bit products let a NaN into the neighbouring row.
    case = make_case(device=device, dtype=torch.float32 if device == "cpu" else HALF, top_k=1, activation="gpt_oss")
    clean = case.run()
    case.tensors["x"][9] = torch.nan
    results = case.run()
    other_tokens, other_experts = torch.arange(70) != 9, torch.arange(5) != case.indices[9].item()
    assert results["out"][9].isnan().all()
    for name, others in (
        ("out", other_tokens),
        ("x", other_tokens),
        ("gate_up", other_experts),
        ("down", other_experts),
    ):
        assert torch.equal(results[name][others], clean[name][others]), name


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_nothing_to_route(device, tokens, top_k):
    case = make_case(tokens, top_k=top_k, device=device, bias=True)
    for name, result in case.run().items():
        assert result.shape == case.tensors["x" if name == "out" else name].shape
        assert not result.any()


def _every_other(tensor, dim):
    return torch.stack((tensor, torch.zeros_like(tensor)), dim + 1).select(dim + 1, 0)


def _misaligned(tensor):
    return torch.cat((tensor.flatten()[:1], tensor.flatten()))[1:].view(tensor.shape)


@pytest.mark.parametrize(
    "restride",
    [lambda t: _every_other(t, 0), lambda t: _every_other(t, t.dim() - 1), lambda t: t.mT.contiguous().mT, _misaligned],
    ids=["rows", "columns", "transposed", "misaligned"],
)
def test_strided_inputs(device, restride):
    case = make_case(device=device, bias=True)
    case.tensors = {name: restride(tensor) for name, tensor in case.tensors.items()}
    case.indices, case.upstream = restride(case.indices), restride(case.upstream)
    check(case)


def test_broadcast_inputs_and_a_pair_in_two_layouts(device):
    case = make_case(device=device, pair=True)
    case.tensors["up"] = case.tensors["up"].mT.contiguous().mT
    case.tensors["down"] = case.tensors["down"][:1].expand(5, -1, -1)
    case.upstream = case.upstream[:1].expand(70, -1)
    check(case)


@pytest.mark.parametrize("leading", [(), (2, 5, 7)])
def test_leading_dimensions(device, leading):
    case = make_case(torch.Size(leading).numel(), device=device)
    flat = case.run()
    case.tensors |= {name: case.tensors[name].view(*leading, -1) for name in ("x", "weights")}
    case.indices, case.upstream = case.indices.view(*leading, -1), case.upstream.view(*leading, -1)
    results = case.run()
    assert results["out"].shape == (*leading, 64)
    assert case.call(fused_moe, case.leaves())._base is None, "FSDP2 would lose its hook on a view"
    assert_same_bits({name: result.view_as(flat[name]) for name, result in results.items()}, flat)


def test_float64_gradients_match_finite_differences():
    case = make_case(5, 4, 3, 3, dtype=torch.float64, device="cpu", bias=True, activation="gpt_oss", interleaved=True)
    leaves = case.leaves()
    assert torch.autograd.gradcheck(
        lambda *values: case.call(fused_moe, dict(zip(leaves, values, strict=True))), tuple(leaves.values())
    )


@pytest.mark.parametrize("name", ["out", "x", "weights", "gate_up", "down"])
def test_the_accuracy_rule_catches_one_wrong_row(name):
    case = make_case()
    ours, plain, truth = case.run(), case.run(reference.fused_moe), case.double().run(reference.fused_moe)
    ours[name].view(-1, ours[name].shape[-1])[-1] *= 1.25
    with pytest.raises(AssertionError, match=name):
        assert_accurate(ours, plain, truth)
