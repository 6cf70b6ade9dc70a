"""LoRA inside the layer, on Triton's kernels and in plain PyTorch. test_hopper_on_cpu.py has it on Hopper's."""

from dataclasses import replace

import pytest
import torch
from moe_cases import FLOAT16_SCALES, HALF, assert_accurate, assert_same_bits, check, make_case, rescaled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from sparsemesh import LoRA, fused_moe
from sparsemesh.moe import operators, reference
from sparsemesh.moe.backends.triton import thin
from sparsemesh.tools.moe.cases import FACTORS

MATRICES = ("gate_up", "gate", "up", "down")
LAYOUTS = {
    "default": {"ranks": (16, 16)},
    "pair": {"ranks": (3, 40), "pair": True, "bias": True},
    "gpt-oss": {"ranks": (8, 1), "interleaved": True, "transposed": True, "activation": "gpt_oss", "bias": True},
    "ungated-first-only": {"ranks": (32, 0), "activation": "relu2", "as_peft": False},
    "odd-second-only": {"ranks": (0, 5), "width": 37, "inner": 21, "dtype": torch.float32},
    "wide": {"ranks": (256, 70), "tokens": 20, "experts": 2},
}


def without_lora(case):
    return replace(case, tensors={name: each for name, each in case.tensors.items() if name not in FACTORS})


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_output_and_every_gradient_are_accurate(device, layout):
    case = make_case(device=device, **layout)
    case.indices[case.indices == 1] = -1
    results = check(case)
    assert not any(results[name][1].any() for name in FACTORS if name in results)


@pytest.mark.parametrize(
    "scales", [*FLOAT16_SCALES, {"gate_up_b": 1e-6, "down_b": 1e-6}], ids=["small", "large", "new"]
)
def test_float16_has_the_range_for_the_gradients(device, scales):
    case = rescaled(make_case(device=device, dtype=torch.float16, ranks=(8, 8)), **scales)
    check(rescaled(case, down_b=scales.get("down", 1)))


def test_float64_is_exact():
    case = make_case(device="cpu", dtype=torch.float64, ranks=(4, 7), bias=True)
    torch.testing.assert_close(case.run(), case.run(reference.fused_moe))


@pytest.mark.parametrize("layout", list(LAYOUTS.values())[:3], ids=list(LAYOUTS)[:3])
def test_with_b_at_zero_the_output_has_the_frozen_layers_bits(device, layout):
    case = rescaled(make_case(device=device, **layout), gate_up_b=0, down_b=0)
    frozen = without_lora(case)
    assert torch.equal(case.call(fused_moe, case.tensors), frozen.call(fused_moe, frozen.tensors))


@pytest.mark.usefixtures("dirty_memory")
def test_each_gradient_alone_and_no_gradient_at_all(device):
    case = make_case(20, device=device, ranks=(4, 8))
    together = case.run()
    for name in ("x", "weights", *FACTORS):
        torch.testing.assert_close(case.run(frozen=case.tensors.keys() - {name})[name], together[name])
    with torch.no_grad():
        assert torch.equal(case.call(fused_moe, case.leaves()), together["out"])


def test_nothing_is_made_of_the_experts_size_and_little_is_kept(device, monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with self:
                if func in inside:
                    return inside[func](*args)
            out = func(*args, **kwargs or {})
            made = [] if func.is_view or func._schema.is_mutable else filter(torch.is_tensor, tree_leaves(out))
            sizes.extend(each.numel() for each in made if each.is_floating_point())
            return out

    inside = {operators.moe_forward: operators.run_forward, operators.moe_backward: operators._backward}
    case = make_case(8, 128, 128, 4, device=device, ranks=(16, 16))
    with Watch():
        case.run(frozen=MATRICES)
    assert 0 < max(sizes) <= case.tensors["down"].numel() / 2
    assert case.kept_bytes(fused_moe) - without_lora(case).kept_bytes(fused_moe) == case.indices.numel() * 64 * 2


def test_a_factors_gradient_lies_as_the_factor_does(device):
    case = make_case(20, device=device, ranks=(4, 8))
    results = case.run(frozen=MATRICES)
    assert all(results[name].stride() == case.tensors[name].stride() for name in FACTORS)


def test_a_factor_may_be_a_slice_or_shared_by_all_experts(device):
    case = make_case(20, device=device, ranks=(8, 8))
    case.tensors["gate_up_a"], case.tensors["gate_up_b"] = (
        case.tensors["gate_up_a"][:, ::2],
        case.tensors["gate_up_b"][..., 1::2],
    )
    case.tensors["down_b"] = case.tensors["down_b"][:1].expand_as(case.tensors["down_b"])
    check(case, frozen=MATRICES)


def test_under_autocast_and_checkpointing_and_compile(device):
    case, mixed = make_case(20, device=device, dtype=torch.float32, ranks=(4, 8)), torch.autocast(device, HALF)
    ours = case.run(mixed(fused_moe))
    assert_accurate(ours, case.run(mixed(reference.fused_moe)), case.double().run(reference.fused_moe))
    assert_same_bits(case.run(lambda *a, **k: checkpoint(mixed(fused_moe), *a, use_reentrant=False, **k)), ours)
    torch.compiler.reset()
    assert_same_bits(case.run(torch.compile(mixed(fused_moe), fullgraph=True, backend="aot_eager")), ours)


@pytest.mark.usefixtures("dirty_memory")
def test_the_order_of_the_thin_gemms_blocks_changes_no_bit(monkeypatch):
    case = make_case(400, 16, 16, 3, ranks=(4, 0))
    whole = case.call(fused_moe, case.tensors)
    monkeypatch.setattr(thin, "_SLAB_BYTES", case.tensors["x"].nbytes // 3 + 1)
    assert torch.equal(case.call(fused_moe, case.tensors), whole)


def test_no_tokens_give_zero_gradients(device):
    assert not any(each.any() for each in make_case(0, device=device, ranks=(4, 8)).run().values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda lora: tuple(lora), TypeError, "lora must be a sparsemesh.LoRA"),
        (lambda lora: lora._replace(down_b=None), ValueError, "lora.down_b is None, and lora.down_a is not"),
        (lambda lora: lora._replace(gate_up_a=None), ValueError, "lora.gate_up_a is None"),
        (lambda lora: lora._replace(gate_up_a=[1]), TypeError, "lora.gate_up_a must be a torch.Tensor"),
        (lambda lora: lora._replace(down_a=lora.down_a.to("meta")), ValueError, "lora.down_a is on meta"),
        (lambda lora: lora._replace(down_a=lora.down_a.double()), TypeError, "lora.down_a must be bfloat16"),
        (lambda lora: lora._replace(down_b=lora.down_b.mT), ValueError, r"down_b must be \[E, H, r\] = \[5, 64, 8\]"),
        (lambda lora: lora._replace(down_a=lora.down_a[0]), ValueError, r"lora.down_a must be \[E, r, I\]"),
        (lambda lora: lora._replace(down_a=lora.down_a[:, :0]), ValueError, "rank r from 1 to 256"),
        (lambda lora: lora._replace(down_a=torch.zeros(5, 257, 48)), ValueError, "rank r from 1 to 256"),
        (lambda lora: lora._replace(gate_up_b=lora.gate_up_b[:, :48]), ValueError, r"gate_up_b must be \[E, 2I, r\]"),
        (lambda lora: lora._replace(scale=torch.ones(())), TypeError, "lora.scale must be a number"),
        (lambda lora: lora._replace(scale=(1, 2, 3)), ValueError, "lora.scale must be one number"),
        (lambda lora: lora._replace(scale=float("nan")), ValueError, "lora.scale must be finite"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(change, error, message):
    case = make_case(device="cpu", ranks=(4, 8))
    lora, plain = LoRA(*(case.tensors[name] for name in FACTORS)), without_lora(case)
    with pytest.raises(error, match=message):
        plain.call(fused_moe, plain.tensors, lora=change(lora))
