"""The Hopper kernels on a GPU: every tiling in every layout, and what can go wrong with clusters and overlap."""

from dataclasses import replace

import pytest
import torch
from hopper_cases import LAYOUTS, MENU, forced, launched, needs_hopper, with_counts  # noqa: F401
from moe_cases import BOUNDED, assert_same_bits, assert_zero_b_changes_no_bit, check, make_case

from sparsemesh import Activation, HopperConfig, MoEConfig
from sparsemesh.tools.moe.cases import MATRICES

pytestmark = needs_hopper


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["hopper-16", "hopper-2x128"])
def test_layouts(name, layout, launched):  # noqa: F811
    case = make_case(3001, 1032, 520, 13, 2, **LAYOUTS[layout])
    case.indices[case.indices == 1] = -1
    results = check(case, config=forced(MENU[name]))
    assert not results["down"][1].any()
    assert set(launched) == {"up", "project", "activation_backward", "weight_gradient", "combine", "sort"}


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("hopper", [*MENU.values(), HopperConfig(48, 2), HopperConfig(112, 2)], ids=str)
def test_experts_of_every_size(hopper):
    """That is every MMA width, every short first K tile of a weight gradient, and more than one band of tiles."""
    check(with_counts([*range(300), 4500]), config=forced(hopper))


def test_the_tiling_changes_no_bit():
    case = with_counts([0, 1, 17, 130, 700])
    first, *others = (case.run(config=forced(hopper)) for hopper in MENU.values())
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("name", MENU)
def test_200_repeats_beside_a_busy_stream(name):
    case, config = make_case(5001, 1032, 520, 24, 2), forced(MENU[name])
    noise, side = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    first = case.run(config=config)
    for _ in range(200):
        with torch.cuda.stream(side):
            for _ in range(4):
                noise @ noise + noise
        assert_same_bits(case.run(config=config), first)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("name", ["hopper-16", "hopper-2x128"])
def test_a_nan_stays_with_its_expert(name):
    case, config = with_counts([70, 3, 129, 300]), forced(MENU[name])
    case.indices[:, 1] = -1
    clean, spoiled = case.run(config=config), case.indices[:, 0] == 1
    case.tensors["x"][spoiled] = case.upstream[spoiled] = torch.nan
    results = case.run(config=config)
    assert results["gate_up"][1].isnan().all()
    for key, result in results.items():
        others = ~spoiled if len(result) == len(spoiled) else [0, 2, 3]
        assert torch.equal(result[others], clean[key][others]), key


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("learning", ["x", "weights", "gate_up", "down"])
def test_each_gradient_alone(learning):
    case, config = with_counts([70, 3, 129, 300]), forced(MENU["hopper-2x128"])
    alone = case.run(frozen=case.tensors.keys() - {learning}, config=config)
    assert torch.equal(alone[learning], case.run(config=config)[learning])


@pytest.mark.usefixtures("dirty_memory")
def test_float16_runs_forward_here_and_backward_on_triton(launched):  # noqa: F811
    check(with_counts([70, 3, 129, 300], dtype=torch.float16, bias=True), config=forced(MENU["hopper-2x128"]))
    assert launched == ["sort", "up", "project", "combine"]


def test_two_streams_at_once():
    cases, config = [make_case(5001, 1032, 520, 24, 2, seed=seed) for seed in (0, 1)], forced(MENU["hopper-2x128"])
    expected, streams = [case.run(config=config) for case in cases], [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    results = []
    for case, stream in list(zip(cases, streams, strict=True)) * 10:
        with torch.cuda.stream(stream):
            results.append(case.run(config=config))
    torch.cuda.synchronize()
    for result, alone in zip(results, expected * 10, strict=True):
        assert_same_bits(result, alone)


def test_what_was_kept_may_come_back_misaligned():
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    case, config = with_counts([70, 3, 129, 300]), forced(MENU["hopper-16"])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: shifted(t) if t.dim() < 3 else t):
        moved = case.run(config=config)
    assert_same_bits(moved, case.run(config=config))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", [*BOUNDED.values(), "swiglu_softcap"], ids=[*BOUNDED, "inkling2"])
def test_triton_gives_a_bounded_activation_the_same_bits(activation, dtype):
    case, config = with_counts([70, 3, 900], 256, 256, activation=activation, dtype=dtype), forced(MENU["hopper-16"])
    on_triton = MoEConfig(replace(config.forward, hopper=None), replace(config.backward, hopper=None))
    assert torch.equal(check(case, config=config)["out"], check(case, config=on_triton)["out"])


def test_a_limit_past_float32_clamps_nothing():
    plain, limited = (with_counts([70, 3], activation=Activation("swiglu", limit)) for limit in (None, 1e300))
    config = forced(MENU["hopper-16"])
    torch.testing.assert_close(limited.run(config=config), plain.run(config=config))


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(
    ("name", "layout"), [*(("hopper-2x128", layout) for layout in LAYOUTS), ("hopper-16", "transposed-pair")]
)
def test_lora_in_every_layout(name, layout, launched):  # noqa: F811
    case, config = make_case(3001, 1032, 520, 13, 2, ranks=(16, 24), **LAYOUTS[layout]), forced(MENU[name])
    case.indices[case.indices == 1] = -1
    check(case, frozen=MATRICES, config=config)
    assert set(launched) == {"up", "project", "activation_backward", "combine", "sort"}
    assert_zero_b_changes_no_bit(case, config=config)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(
    ("name", "ranks"), [("hopper-16", (1, 256)), ("hopper-128", (64, 24)), ("hopper-2x128", (256, 1))], ids=str
)
def test_lora_on_experts_of_every_size_whose_matrices_learn_too(name, ranks):
    check(with_counts([*range(300), 4500], ranks=ranks), config=forced(MENU[name]))


@pytest.mark.parametrize("name", ["hopper-16", "hopper-2x128"])
def test_lora_repeats_beside_a_busy_stream(name):
    """The thin GEMMs are Triton's, and the Hopper kernels that read their results may start before those end."""
    case, options = (
        make_case(3001, 1032, 520, 13, 2, ranks=(16, 24)),
        {"frozen": MATRICES, "config": forced(MENU[name])},
    )
    noise, side = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    first = case.run(**options)
    for turn in range(100):
        with torch.cuda.stream(side):
            noise @ noise + noise
        case.upstream.neg_(), case.tensors["x"].neg_()  # So that what the last call left in a buffer is wrong.
        results = case.run(**options)
        if turn % 2:
            assert_same_bits(results, first)
