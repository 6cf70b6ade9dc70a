"""`patch(fp8=True)`."""

import pytest
import torch
from adapted import TOKENS, adapt, base
from transformers import AutoModelForCausalLM

from sparsemesh.hf import ExpertsQuantConfig, patch
from sparsemesh.hf.experts import forward
from sparsemesh.hf.experts.forward import asks, experts_of

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh")]


def packed(folder, format):
    base().float().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=ExpertsQuantConfig(format))


def test_it_is_off_until_asked_for_stays_on_and_reaches_adapters(tmp_path, monkeypatch):
    seen, real = [], forward.fused_moe
    monkeypatch.setattr(forward, "fused_moe", lambda *a, **k: seen.append((k["fp8"], k["lora"])) or real(*a, **k))
    model = packed(tmp_path, "mxfp4")
    logits = [patch(model, fp8=fp8)(TOKENS).logits for fp8 in (None, True, None, False)]
    assert [torch.equal(each, logits[0]) for each in logits] == [True, False, False, True]
    assert torch.equal(logits[1], logits[2])
    assert (logits[1] - logits[0]).norm() < 0.1 * logits[0].norm()

    seen.clear()
    adapted = patch(adapt(model), fp8=True)
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert {(fp8, lora is not None) for fp8, lora in seen} == {(True, True)}
    assert all(each.grad.isfinite().all() for each in adapted.parameters() if each.requires_grad)


@pytest.mark.newest_only
def test_a_compiled_graph_follows_it(tmp_path):
    model = packed(tmp_path, "fp8")
    experts, x = experts_of(model)[0], torch.randn(3, model.config.hidden_size, generator=torch.manual_seed(0))
    arguments = x, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    for fp8 in (None, True, False):
        patch(model, fp8=fp8)
        assert torch.equal(compiled(*arguments), experts(*arguments))


def test_other_experts_are_refused_and_left_as_they_were(tmp_path):
    with pytest.raises(ValueError, match=r"0\.mlp\.experts\.gate_up_proj is not quantized; .*ExpertsQuantConfig"):
        patch(model := base(), fp8=True)
    assert not any(map(asks, experts_of(model)))
    with pytest.raises(ValueError, match="gate_up_proj is nf4"):
        patch(packed(tmp_path, "nf4"), fp8=True)
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        patch(model, fp8="yes")
