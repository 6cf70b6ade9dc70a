"""The one line fuses the experts, or says once why not."""

from types import MethodType

import pytest
import quantized_models
import torch
from families import CannotBuild, expert_families, skeleton, tiny
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import sparsemesh.hf  # noqa: F401
from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.experts.gates import find_gate

pytestmark = pytest.mark.usefixtures("plain_cpu")


@pytest.fixture
def said(recwarn):
    warn_once.cache_clear()
    return lambda: [str(each.message) for each in recwarn if str(each.message).startswith("sparsemesh")]


@pytest.mark.parametrize("family", expert_families())
def test_every_family_is_switched_or_told_why_not(family, said):
    try:
        stock = skeleton(family)
    except CannotBuild as error:
        pytest.skip(str(error))
    assert said() == []
    with torch.device("meta"):
        built = type(stock)._from_config(skeleton(family).config, experts_implementation="sparsemesh")
    stock.set_experts_implementation("sparsemesh")
    for model in (built, stock):
        assert {each.config._experts_implementation for each in experts_of(model)} <= {"sparsemesh"}
    assert len(said()) == (not experts_of(stock)), said()


@pytest.mark.parametrize(("family", "cause"), [("llama4_text", "has Llama4Text"), ("llama", "has no experts")])
def test_the_cause_is_named_once_at_load(family, cause, said, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="sparsemesh")
    assert [cause in each for each in said()] == [True]
    model(torch.ones(1, 2, dtype=torch.long))
    assert len(said()) == 1


def test_experts_that_transformers_packed_in_fp8_are_refused_at_a_switch(tmp_path, monkeypatch):
    quantized_models.fp8(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # As on a GPU.
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    with pytest.raises(ValueError, match="packed in FP8; give from_pretrained"):
        model.set_experts_implementation("sparsemesh")
    assert model.config._experts_implementation == "eager"


def test_experts_that_transformers_is_to_pack_in_mxfp4_are_named_before_they_are_read(said, tmp_path, monkeypatch):
    tiny("gpt_oss", **quantized_models.WIDE).save_pretrained(tmp_path)
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)  # As on a GPU.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: None)
    monkeypatch.setattr("transformers.modeling_utils.get_model_conversion_mapping", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation="sparsemesh", quantization_config=Mxfp4Config()
        )
    assert ["ExpertsQuantConfig('mxfp4')" in each for each in said()] == [True]


class GpuOnly(torch.nn.Module):
    def forward(self, x):
        raise NotImplementedError("there is no kernel for the CPU")


@pytest.mark.parametrize(
    ("activation", "layer", "kind"), [("silu", "SiLU", "swiglu"), ("gelu_pytorch_tanh", "GeluTanh", "geglu_tanh")]
)
def test_an_activation_from_the_hub_stays_fused(activation, layer, kind):
    kernels = pytest.importorskip("kernels", reason="needs a later transformers")
    (experts, *_), repository = experts_of(tiny("mixtral", hidden_act=activation)), kernels.LayerRepository
    if not hasattr(experts.act_fn, "kernel_layer_name"):
        pytest.skip("this transformers takes no kernels from this release of their library")

    class Local(repository):
        def load(self):
            return GpuOnly

    with kernels.use_kernel_mapping({layer: {"cpu": Local(f"own/{kind}", layer_name="GpuOnly", version=1)}}):
        kernels.kernelize(experts, mode=kernels.Mode.INFERENCE, device="cpu")
    assert experts.act_fn.forward.__func__ is GpuOnly.forward
    assert find_gate(experts)[0] == kind


def test_an_activation_that_the_user_replaced_is_not_taken_for_the_hubs(said):
    experts, *_ = experts_of(tiny("mixtral"))
    experts.act_fn.forward = MethodType(lambda _, x: x.sin(), experts.act_fn)
    assert (find_gate(experts), len(said())) == (None, 1)


def test_a_kernel_from_the_hub_for_the_whole_block_is_named(said, monkeypatch):
    model = tiny("gpt_oss")
    block = model.model.layers[0].mlp
    monkeypatch.setattr(type(block), "kernel_layer_name", "MegaBlocksMoeMLP", raising=False)
    model.set_experts_implementation("sparsemesh")
    model(tokens := torch.ones(1, 2, dtype=torch.long))
    assert said() == []
    block.forward = MethodType(lambda _, hidden: (hidden, None), block)
    model(tokens)
    assert ["use_kernels=False" in each for each in said()] == [True]


def test_a_model_that_does_not_ask_gets_no_hook():
    assert not any(module._forward_pre_hooks for module in tiny("mixtral").modules())
