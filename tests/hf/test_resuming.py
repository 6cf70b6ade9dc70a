"""Going on from what `save_pretrained` wrote, as `Trainer` does, with `load_state_dict`."""

import copy
import os
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from families import tiny
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file
from shipped import checkpoint, load, plain, stored
from sparse_models import GROUPED_MODELS, MODELS, batch, build, needs

from sparsemesh import hf

pytestmark = pytest.mark.usefixtures("plain_cpu")


def reloaded(model, folder, **options):
    """The names of the weights that did not come back."""
    expected = copy.deepcopy(model.state_dict())
    model.save_pretrained(folder, **options)
    for each in model.parameters():
        each.data += 1
    for file in folder.glob("*.safetensors"):
        model.load_state_dict(load_file(file), False)
    return [name for name, each in model.state_dict().items() if not torch.equal(each, expected[name])]


@pytest.mark.parametrize("kind", [*MODELS, *GROUPED_MODELS])
def test_a_patched_model_gets_every_weight_back(kind, tmp_path):
    assert reloaded(hf.patch(build(kind)), tmp_path) == []


def test_the_experts_of_a_layer_may_lie_in_several_files_and_other_models_are_left_alone(tmp_path):
    model = tiny("qwen3_moe")
    assert any("experts" in name for name in reloaded(model, tmp_path / "stock"))
    model.set_experts_implementation("sparsemesh")
    expert = model.model.layers[-1].mlp.experts.down_proj[0]
    assert reloaded(model, tmp_path / "ours", max_shard_size=3 * expert.nbytes) == []


@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
def test_a_model_that_does_not_ask_for_us_loads_as_in_stock(kind, tmp_path):
    hf.patch(build(kind))
    assert any("experts" in name for name in reloaded(build(kind), tmp_path))
    with pytest.raises(StrictDataclassError, match="layer_types"):
        transformers.PreTrainedConfig.from_json_file(tmp_path / "config.json")


@pytest.mark.parametrize("part", [".experts.", ".self_attn."])
def test_fp8_codes_are_not_taken_for_the_weights_of_a_model_in_16_bits(part):
    model = load(plain("fp8-in-32"))
    before = copy.deepcopy(model.state_dict())
    state = {key: each for key, each in stored(checkpoint("fp8-in-32")).items() if part in key}
    with pytest.raises(ValueError, match=rf"{part}.* in FP8.*load the model from that checkpoint"):
        model.load_state_dict(state, False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@mock.patch.dict(os.environ)  # Trainer leaves its settings there.
def train(model, folder, resume=None):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, save_steps=1, learning_rate=1e-2, use_cpu=True, report_to="none"
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in batch(length=9)[0]]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
    return model.state_dict()


WAYS_TO_ASK = {
    "patched": lambda kind, folder: hf.patch(build(kind)),
    "loaded": lambda kind, folder: type(build(kind)).from_pretrained(folder, experts_implementation="sparsemesh"),
}


@pytest.mark.newest_only
@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
@pytest.mark.parametrize("way", WAYS_TO_ASK)
def test_a_resumed_trainer_ends_where_an_unbroken_one_does_and_stock_still_refuses(kind, way, tmp_path):
    build(kind).save_pretrained(tmp_path)
    ours, halfway = partial(WAYS_TO_ASK[way], kind, tmp_path), str(tmp_path / "unbroken" / "checkpoint-1")
    unbroken = train(ours(), tmp_path / "unbroken")
    torch.testing.assert_close(train(ours(), tmp_path / "resumed", halfway), unbroken)
    with pytest.raises(StrictDataclassError, match="layer_types"):
        train(build(kind), tmp_path / "stock", halfway)
