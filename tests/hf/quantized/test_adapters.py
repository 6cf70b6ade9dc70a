"""LoRA on packed experts, against PEFT's own path on the values that they stand for."""

import os
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from adapted import TOKENS, adapt, assert_fused_and_equal, assert_match, fused_only, lora, results
from shipped import checkpoint, differences, load, plain, stored, unpacked
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend, set_seed

from sparsemesh.hf import ExpertsQuantConfig

pytestmark = pytest.mark.usefixtures("plain_cpu")


def packed(name="fp8-in-32", **options):
    if name == "nf4":
        return load(plain("fp8-in-32"), dtype=torch.float32, quantization_config=ExpertsQuantConfig(name))
    return load(checkpoint(name), dtype=torch.float32, **options)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-fp8", "nf4"])
def test_gradients_are_pefts_and_the_adapter_opens_either_way(name, tmp_path):
    targets = {"target_modules": ["o_proj"]}
    stock, ours = adapt(unpacked(model := packed(name)), **targets), adapt(model, **targets)
    ours.gradient_checkpointing_enable()
    assert_fused_and_equal(ours.train(), stock)
    ours.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    assert differences(stored(tmp_path / "ours"), stored(tmp_path / "stock")) == []
    opened = peft.PeftModel.from_pretrained(packed(name), tmp_path / "stock")
    merged = peft.PeftModel.from_pretrained(unpacked(packed(name)), tmp_path / "ours").merge_and_unload()
    assert_match({"logits": opened(TOKENS).logits}, {"logits": merged(TOKENS).logits})


def test_transformers_own_ways_to_an_adapter(tmp_path):
    (model := packed()).add_adapter(lora())
    with fused_only():
        expected = model(TOKENS).logits
    model.save_pretrained(tmp_path)
    (again := packed()).load_adapter(str(tmp_path))
    whole = type(model).from_pretrained(tmp_path, experts_implementation="sparsemesh", dtype=torch.float32)
    assert [each(TOKENS).logits.equal(expected) for each in (again, whole, packed())] == [True, True, False]


@pytest.mark.newest_only
def test_in_bfloat16_and_after_pefts_preparation():
    expected = results(adapt(packed("gpt-oss")))
    assert_match(results(adapt(peft.prepare_model_for_kbit_training(load(checkpoint("gpt-oss"))))), expected, 0.02)
    narrow = peft.get_peft_model(load(checkpoint("qwen3-fp8")), lora(), autocast_adapter_dtype=False)
    assert {each.dtype for each in results(narrow).values()} == {torch.bfloat16}


def test_merging_is_refused_before_anything_is_merged(tmp_path):
    model = adapt(packed(), target_modules=["q_proj"])
    expected, wrapper = model(TOKENS).logits, model.base_model.model.model.layers[1].mlp.experts
    for merge in (model.merge_and_unload, model.merge_adapter, wrapper.merge, lambda: wrapper.merge(safe_merge=True)):
        with pytest.raises(ValueError, match="cannot be merged into quantized experts"):
            merge()
    assert model(TOKENS).logits.equal(expected)
    assert not any(getattr(each, "merged_adapters", None) for each in model.modules())
    with pytest.raises(ValueError, match="save the PeftModel"):
        model.get_base_model().save_pretrained(tmp_path)
    with model.disable_adapter():
        assert model(TOKENS).logits.equal(packed()(TOKENS).logits)
    model.unload().save_pretrained(tmp_path)
    assert differences(stored(tmp_path), stored(checkpoint("fp8-in-32"))) == []


def test_an_adapter_beside_the_experts_merges_and_is_saved(tmp_path):
    model = adapt(packed(), target_modules=["q_proj"], target_parameters=None)
    expected = model(TOKENS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_match({"logits": load(tmp_path)(TOKENS).logits}, {"logits": expected})


def test_what_would_train_the_codes_or_take_pefts_own_path_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="on quantized experts: the active adapters' ranks"):
        adapt(packed(), r=257)(TOKENS)
    with pytest.raises(ValueError, match="down_proj_scales holds scales"):
        adapt(packed(), target_parameters=["down_proj_scales"])
    with pytest.raises(ValueError, match="modules_to_save names a Qwen3MoeSparseMoeBlock"):
        adapt(packed(), target_modules=["q_proj"], target_parameters=None, modules_to_save=["mlp"])
    monkeypatch.setattr(peft, "__version__", "0.18.0")
    with pytest.raises(ValueError, match=r"on quantized experts: PEFT is at 0\.18"):
        adapt(packed())


@pytest.mark.newest_only
def test_an_adapter_on_offloaded_experts_is_refused_with_a_cure_that_works(tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path}
    with pytest.raises(ValueError, match="device_map offloads these experts"):
        adapt(packed(**options))(TOKENS)
    first = {"target_parameters": ["layers.0.mlp.experts.down_proj"]}
    assert adapt(packed(**options), **first)(TOKENS).logits.equal(adapt(packed(), **first)(TOKENS).logits)


@pytest.mark.parametrize("add", [peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)])
@pytest.mark.parametrize("stored_as", [plain, checkpoint])
def test_an_adapter_is_not_loaded_onto_layers_on_disk_and_the_checkpoint_stays(stored_as, add, tmp_path, monkeypatch):
    """gpt-oss's tensors are read from its own files, which PEFT would then write over, given a relative path."""
    monkeypatch.chdir(tmp_path)
    before = stored(shutil.copytree(stored_as("gpt-oss"), Path("model")))
    adapt(load(Path("model")), target_modules=["q_proj"], target_parameters=None).save_pretrained("adapter")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = load(Path("model"), device_map=places | {"model.layers.1": "disk"}, offload_folder="spare")
    with pytest.raises(ValueError, match="keeps layers on disk"):
        add(model, "adapter")
    assert differences(stored(Path("model")), before) == []
    add(load(Path("model"), device_map=places | {"model.layers.1": "cpu"}), "adapter")


def _trained(model, folder):
    trl, datasets = (pytest.importorskip(name, reason="needs the dev extra") for name in ("trl", "datasets"))
    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(model.config.vocab_size)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    config = trl.SFTConfig(
        folder, max_steps=2, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, max_grad_norm=0, bf16=False,
        use_cpu=True, save_steps=2, report_to="none", disable_tqdm=True,
    )  # fmt: skip
    set_seed(0)
    trainer = trl.SFTTrainer(
        model, args=config, peft_config=lora(task_type="CAUSAL_LM"),
        train_dataset=datasets.Dataset.from_dict({"text": ["w3 w4 w5 w6", "w7 w8 w9", "w10 w11", "w12 w13 w14"]}),
        processing_class=TokenizersBackend(tokenizer_object=words, pad_token="w0", eos_token="w2"),
    )  # fmt: skip
    before = {key: each.clone() for key, each in peft.get_peft_model_state_dict(trainer.model).items()}
    trainer.train()
    return {key: each - before[key] for key, each in stored(folder / "checkpoint-2").items()}


@pytest.mark.newest_only
@pytest.mark.filterwarnings("ignore")
@mock.patch.dict(os.environ)  # Trainer leaves its settings there.
def test_trl_takes_stocks_steps(tmp_path):
    stock = _trained(unpacked(packed("gpt-oss")), tmp_path / "stock")
    with fused_only():
        ours = _trained(packed("gpt-oss"), tmp_path / "ours")
    assert all(each.any() for each in stock.values())
    assert_match(ours, stock, tolerance=1e-3)
