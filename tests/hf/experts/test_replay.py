"""Experts modules share a tape only where it gives each its own result."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from adapted import base
from moe_cases import KERNEL_DEVICE
from torch.nn.utils import parametrize

from sparsemesh import hf
from sparsemesh.core.replay.calls import forget_tapes
from sparsemesh.hf.experts import forward
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.moe.menu import FORWARD


@pytest.mark.parametrize("format", [None, pytest.param("mxfp4", marks=pytest.mark.gpu)])
def test_layers_share_a_tape_and_a_changed_one_gets_its_own_result(plays, monkeypatch, tmp_path, format):
    monkeypatch.setenv(FORWARD.variable, "hopper-8")
    (model := base("gpt_oss", "sparsemesh", hidden_size=64, intermediate_size=64)).save_pretrained(tmp_path)
    if format:
        model = type(model).from_pretrained(tmp_path, quantization_config=hf.ExpertsQuantConfig(format))
    first, second = experts_of(model.to(KERNEL_DEVICE, torch.bfloat16).requires_grad_(False))
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)).to(KERNEL_DEVICE, torch.bfloat16)
    weights, indices = x[:, :4].topk(2)
    changes = [
        lambda: None,
        lambda: setattr(second.down_proj_bias, "data", second.down_proj_bias + 1),
        lambda: setattr(second, "limit", 0.01),
    ]
    outs = []
    for change in changes:
        for _ in range(2):
            first(x, indices, weights)
        change()
        with mock.patch.object(forward, "fused_moe", wraps=forward.fused_moe) as planned:
            outs.append(second(x, indices, weights))
        assert planned.called == (change is changes[-1])
        forget_tapes()
        assert torch.equal(outs[-1], second(x, indices, weights))
        forget_tapes()
    assert len(plays) == 2
    assert len({each.sum().item() for each in outs}) == 3


def test_no_cache_keeps_a_parametrized_modules_weights(plays, monkeypatch):
    monkeypatch.setenv(FORWARD.variable, "hopper-8")
    model = base("gpt_oss", "sparsemesh", hidden_size=64, intermediate_size=64).to(KERNEL_DEVICE, torch.bfloat16)
    module = parametrize.register_parametrization(experts_of(model)[0], "down_proj", torch.nn.Identity())
    with torch.no_grad():
        module(x := module.down_proj_bias[:3], *x[:, :4].topk(2)[::-1])
    alive = weakref.ref(module)
    del model, module
    gc.collect()
    assert alive() is None
