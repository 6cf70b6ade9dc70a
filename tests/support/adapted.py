"""Tiny models with PEFT's LoRA on their experts, and what the tests read from them."""

import copy
from contextlib import contextmanager
from functools import cache
from unittest import mock

import peft
import torch
from families import tiny

from sparsemesh import hf  # noqa: F401
from sparsemesh.hf.experts import forward

MATRICES = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = torch.randint(3, 30, (4, 8), generator=torch.Generator().manual_seed(0))
_tiny = cache(tiny)


def base(family="qwen3_moe", experts="eager", **overrides):
    model = copy.deepcopy(_tiny(family, **overrides))
    model.set_experts_implementation(experts)
    return model


def lora(**options):
    """B is not zero, or A would have no gradient."""
    usual = {"r": 3, "lora_alpha": 5, "target_modules": [], "target_parameters": MATRICES, "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapt(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora(**options))


def stock_and_ours(family="qwen3_moe", **options):
    return [adapt(base(family, experts), **options) for experts in ("eager", "sparsemesh")]


def results(model, tokens=TOKENS):
    """The logits, and every gradient."""
    model.zero_grad()
    out = model(input_ids=tokens, labels=tokens, use_cache=False)
    if out.loss.requires_grad:
        out.loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"logits": out.logits.detach()} | gradients


def assert_match(ours, stock, tolerance=1e-4):
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name].reshape(expected.shape) - expected).norm() <= tolerance * expected.norm() + 1e-8, name


@contextmanager
def fused_only():
    """Fail if PEFT adds an adapter to the experts itself, or if no factor reaches the op. Gives the op's mock."""
    with (
        mock.patch("torch.nn.utils.parametrize.register_parametrization", side_effect=AssertionError("PEFT merged")),
        mock.patch.object(forward, "fused_moe", wraps=forward.fused_moe) as op,
    ):
        yield op
    assert any(call.kwargs["lora"] for call in op.call_args_list)


def assert_fused_and_equal(ours, stock, tolerance=1e-4):
    with fused_only():
        found = results(ours)
    assert_match(found, results(stock), tolerance)
