"""What only a GPU shows: models loaded onto it, offloading beside NCCL, and waits for the device."""

from functools import partial

import hf_gpu_ranks
import pytest
import shipped
import torch
from families import tiny
from spread_models import assert_same_bits, tensors_of
from transformers import AutoModelForCausalLM

from sparsemesh.core.launch import plan_job, run_ranks
from sparsemesh.hf.experts import forward

pytestmark = pytest.mark.gpu
ONE_LINE = {"experts_implementation": "sparsemesh", "device_map": "cuda"}


def told(body, ranks):
    with run_ranks(plan_job("nccl", ranks, 120), body) as outcome:
        assert outcome.fault is None, outcome.fault.message
    return outcome.told


@pytest.fixture
def fused_calls(monkeypatch):
    calls, fused_moe = [], forward.fused_moe
    monkeypatch.setattr(forward, "fused_moe", lambda *a, **k: calls.append(k) or fused_moe(*a, **k))
    return calls


class Silu(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x):
        assert x.is_cuda
        return torch.nn.functional.silu(x)


def test_a_model_that_is_loaded_onto_the_gpu_stays_fused(tmp_path, fused_calls, monkeypatch):
    """Later releases give it kernels from the hub. Only their download is stood in for."""

    def download(repository, _):
        if repository.layer_name != "Silu":
            raise FileNotFoundError
        return Silu

    if is_kernelized := hasattr(type(stock := tiny("qwen3_moe")), "kernels_mode"):
        monkeypatch.setattr("kernels._internals.layer.layer._get_layer_memoize", download)
    stock.save_pretrained(tmp_path)
    model, tokens = AutoModelForCausalLM.from_pretrained(tmp_path, **ONE_LINE), hf_gpu_ranks.TOKENS
    modules = forward.experts_of(model)
    assert (modules[0].act_fn.forward.__func__ is Silu.forward) == is_kernelized
    for is_training in (False, True):
        logits = model.train(is_training)(tokens.cuda()).logits
        torch.testing.assert_close(logits.cpu(), stock(tokens).logits, rtol=1e-3, atol=1e-3)
    assert len(fused_calls) == 2 * len(modules)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "kimi-k2"])
def test_a_quantized_checkpoint_stays_packed_on_the_gpu(name, fused_calls):
    model = shipped.load(shipped.checkpoint(name), device_map="cuda", dtype=torch.float32, use_kernels=False)
    logits, tokens = model(hf_gpu_ranks.TOKENS.cuda()).logits, hf_gpu_ranks.TOKENS
    assert fused_calls
    torch.testing.assert_close(logits.cpu(), shipped.unpacked(model.cpu())(tokens).logits, rtol=1e-2, atol=1e-2)


def test_loading_training_and_saving_on_the_gpu_and_offloaded(tmp_path):
    (stock := tiny("mixtral", experts=6, vocab_size=67, tie_word_embeddings=True)).save_pretrained(tmp_path / "before")
    places = told(partial(hf_gpu_ranks.load_step_and_save, tmp_path), 4)
    assert [each[0] for each in places] == [{"resident": {"cuda"}, "offloaded": {"cpu"}}] * 4
    before = tensors_of(stock)
    stock.train()(hf_gpu_ranks.TOKENS, labels=hf_gpu_ranks.TOKENS).loss.backward()
    torch.optim.SGD(stock.parameters(), lr=1).step()
    for name in ("resident", "offloaded"):
        assert_same_bits(tensors_of(AutoModelForCausalLM.from_pretrained(tmp_path / name / "loaded")), before)
        trained = AutoModelForCausalLM.from_pretrained(tmp_path / name / "trained")
        torch.testing.assert_close(tensors_of(trained), tensors_of(stock), rtol=1e-3, atol=1e-3)


def test_context_parallelism_checks_each_batch_and_never_drains_the_device(tmp_path):
    (stock := tiny("qwen3")).save_pretrained(tmp_path)
    losses, refusals = zip(
        *(each[0] for each in told(partial(hf_gpu_ranks.context_parallel_steps, tmp_path), 2)), strict=True
    )
    assert sum(losses) / 2 == pytest.approx(stock(**hf_gpu_ranks.padded("cpu")).loss.item(), rel=1e-4)
    for different, holed in refusals:
        assert "different batches" in different
        assert "pad on the right" in holed
