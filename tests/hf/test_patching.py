"""`patch` on models without sparse attention, as far as that compiles nothing."""

import copy
import pickle

import pytest
import torch
from adapted import TOKENS, adapt, assert_fused_and_equal, base
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from sparsemesh.hf import patch
from sparsemesh.hf.experts.forward import asks, experts_of

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.newest_only]


def is_compiled(layer):
    return type(layer) is not type(base().model.layers[0])


@pytest.mark.parametrize("is_peft_first", [False, True])
def test_the_experts_are_switched_before_or_after_peft(is_peft_first):
    ours = patch(adapt(base())) if is_peft_first else adapt(patch(base()))
    assert_fused_and_equal(ours, adapt(base()))
    assert not any(map(is_compiled, ours.get_decoder().layers))


def test_a_model_of_the_same_config_is_spared():
    model = base()
    other = type(model)(model.config)
    assert patch(model, compile=True) is model
    assert all(map(asks, experts_of(model)))
    assert not any(map(asks, experts_of(other)))
    assert not any(map(is_compiled, other.model.layers))


def test_a_vision_tower_is_left_as_it_is():
    model = base("qwen3_vl_moe")
    before = {name: type(each) for name, each in model.named_modules()}
    changed = [name for name, each in patch(model, compile=True).named_modules() if type(each) is not before[name]]
    assert changed == ["model.language_model.layers.0", "model.language_model.layers.1"]


def test_a_wrapper_for_checkpointing_stays_outside():
    model = base()
    layer = model.model.layers[0]
    wrapper = model.model.layers[0] = checkpoint_wrapper(layer)
    kind = type(wrapper)
    patch(model, compile=True)
    assert is_compiled(layer)
    assert type(wrapper) is kind


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="compile must be True or False"):
        patch(base(), compile="max-autotune")
    with pytest.raises(ValueError, match=r"whole model .* got Qwen3MoeDecoderLayer"):
        patch(base().model.layers[0])


def test_patching_twice_copying_and_saving_change_nothing(tmp_path):
    stock, ours = base(), patch(base(), compile=True)
    kind = type(ours.model.layers[0])
    for model in (patch(ours, compile=True), patch(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(model.model.layers[0]) is kind
        assert len(model.model._forward_pre_hooks) == 1
        assert model.state_dict().keys() == stock.state_dict().keys()
        torch.testing.assert_close(model(TOKENS).logits, stock(TOKENS).logits)
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("stock", "ours")))
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
