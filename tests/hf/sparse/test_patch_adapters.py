"""PEFT's adapters on every linear layer of a patched model, and checkpoints that are quantized."""

import copy
import re
from functools import partial

import peft
import pytest
import torch
from adapted import assert_match
from quantized_models import rewrite
from shipped import FP8, block_fp8, checkpoint, load, unpacked
from sparse_models import (
    GROUPED_MODELS,
    MODELS,
    assert_close,
    assert_same,
    batch,
    build,
    needs,
    outputs,
    pair,
    same_choices,
)
from transformers import BitsAndBytesConfig, FineGrainedFP8Config

from sparsemesh.hf import patch
from sparsemesh.hf.experts.packed import has_packed
from sparsemesh.hf.quantized.plan import PLAN

pytestmark = pytest.mark.usefixtures("plain_cpu")
IDS, MASK = batch((0, 3))


def adapt(model, target_modules="all-linear", **options):
    """B is not zero, or A would have no gradient."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def merged(layer, x):
    weight = layer.base_layer.weight + layer.get_delta_weight("default")
    return torch.func.functional_call(layer.base_layer, {"weight": weight}, x)


def compare(stock, ours):
    with same_choices(stock, ours, MASK):
        found = outputs(ours, IDS, MASK)
        assert_same(found, outputs(stock, IDS, MASK))
    return found


@pytest.mark.parametrize("kind", MODELS)
def test_lora_on_all_linear_layers_trains_as_in_stock(kind):
    stock, ours = map(adapt, pair(kind))
    for name, layer in stock.named_modules():
        if name.endswith("o_a_proj"):  # PEFT cannot run this one, but it can merge it.
            layer.forward = partial(merged, layer)
    found = compare(stock, ours)
    trained = {name for name, each in ours.named_parameters() if each.requires_grad}
    assert {name for name in trained if not re.search("visual|vision|projector", name)} == found.keys() - {"logits"}


@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
def test_lora_on_a_grouped_projection_switches_off_and_merges(kind):
    stock, ours = pair(kind)
    ours = adapt(ours, ["o_a_proj"])
    with ours.disable_adapter():
        assert_close(ours(IDS).logits, stock(IDS).logits)
    expected = adapt(stock, ["o_a_proj"]).merge_and_unload()(IDS).logits
    assert_close(ours(IDS).logits, expected)
    ours.merge_adapter()
    assert_close(ours(IDS).logits, expected)
    with pytest.raises(ValueError, match="o_a_proj has groups"):
        adapt(pair(kind)[1], ["o_a_proj"], use_dora=True)(IDS)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"use_rslora": True}], ids=str)
def test_an_adapter_from_before_patching_generates_switches_off_and_merges(options):
    stock = adapt(build("deepseek_v32"), ["kv_b_proj", "wk"], **options).eval()
    ours, plain = patch(copy.deepcopy(stock)), build("deepseek_v32")(IDS).logits
    compare(stock, ours)
    settings = {"input_ids": IDS, "attention_mask": MASK, "max_new_tokens": 4}
    assert torch.equal(ours.generate(**settings), stock.generate(**settings))
    with ours.disable_adapter():
        assert_close(ours(IDS).logits, plain)
    assert not any(each.requires_grad for name, each in ours.named_parameters() if ".indexer." in name)
    assert_close(ours.merge_and_unload()(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("saved", ["indexer", "k_norm"])
@pytest.mark.parametrize("patches_first", [False, True])
def test_a_copy_from_modules_to_save_is_frozen_with_the_indexer(saved, patches_first):
    def learning():
        return {name for name, each in model.named_parameters() if each.requires_grad and ".indexer." in name}

    model = build("deepseek_v32")
    model = patch(adapt(patch(model) if patches_first else model, ["o_proj"], modules_to_save=[saved]))
    assert not learning()
    with model.disable_adapter():
        pass
    assert not learning()
    model.set_adapter("default")
    assert not learning()
    patch(model, indexer_loss=1.0)
    assert learning() == {name for name, _ in model.named_parameters() if "modules_to_save" in name}


def test_a_small_update_is_learned_under_autocast():
    stock, ours = (adapt(model, ["kv_b_proj"]) for model in pair("deepseek_v32", index_topk=40, num_experts_per_tok=4))
    for name, parameter in (*stock.named_parameters(), *ours.named_parameters()):
        parameter.data *= 1e-3 if "lora_B" in name else 1  # Below what bfloat16 can add to the weight.
    exact = outputs(stock, IDS, MASK)
    with torch.autocast("cpu", torch.bfloat16):
        found, plain = outputs(ours, IDS, MASK), outputs(stock, IDS, MASK)
    for name in exact:
        assert (found[name] - exact[name]).norm() <= 2 * (plain[name] - exact[name]).norm(), name


def test_dropout_on_kv_b_proj_is_refused_only_in_training():
    stock, ours = (adapt(model, ["kv_b_proj", "o_proj"], lora_dropout=0.1).eval() for model in pair("deepseek_v32"))
    assert_close(ours(IDS).logits, stock(IDS).logits)
    with pytest.raises(ValueError, match=r'lora_dropout=0\.0, or .* exclude_modules=\["kv_b_proj"\]'):
        ours.train()(IDS)
    cured = adapt(pair("deepseek_v32")[1], ["kv_b_proj", "o_proj"], lora_dropout=0.1, exclude_modules=["kv_b_proj"])
    assert not torch.equal(cured.train()(IDS).logits, cured(IDS).logits)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_adapters_that_are_not_one_matrix_are_refused():
    with pytest.raises(ValueError, match="kv_b_proj has an adapter with lora_bias"):
        peft.get_peft_model(pair("deepseek_v32")[1], peft.LoraConfig(target_modules=["kv_b_proj"], lora_bias=True))(IDS)
    with pytest.raises(ValueError, match="kv_b_proj has an adapter with ALora"):
        patch(adapt(build("deepseek_v32"), ["kv_b_proj"], alora_invocation_tokens=[5], task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="kv_b_proj has hooks"):
        adapt(pair("deepseek_v32")[1], ["kv_b_proj"]).eval()(IDS, adapter_names=["default", "__base__"])


def test_prompt_tuning_on_left_padding_names_a_cure_that_works():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock, ours = (peft.get_peft_model(each, config) for each in pair("deepseek_v32"))
    ours.prompt_encoder.load_state_dict(stock.prompt_encoder.state_dict())
    (ids, mask), options = batch(right=(0, 3)), {"max_new_tokens": 2, "suppress_tokens": [0]}
    for call, padded in ((ours, (IDS, MASK)), (partial(ours.generate, **options), (ids, mask))):
        with pytest.raises(ValueError, match=r"prompt tuning.*train padded on the right, and generate without padding"):
            call(input_ids=padded[0], attention_mask=padded[1])
    assert_close(*(each(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss for each in (ours, stock)))
    assert torch.equal(*(each.generate(input_ids=ids[:1], **options) for each in (ours, stock)))


def test_prefix_tuning_is_told_what_to_use_instead():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="prefix tuning, use LoRA or prompt tuning"):
        peft.get_peft_model(pair("deepseek_v32")[1], config)(IDS)


@pytest.fixture
def fp8_folder(kind, tmp_path):
    """As DeepSeek-V3.2 ships: the indexer's two wide projections are in FP8 too."""
    build(kind, moe_intermediate_size=32).save_pretrained(tmp_path)
    torch.manual_seed(0)
    convert = block_fp8(torch.float32, 32, r"self_attn\.(\w+_proj\w*|indexer\.(wq_b|wk))\.weight$|experts\..*weight$")
    rewrite(tmp_path, convert, quantization_config=FP8 | {"weight_block_size": [32, 32]})
    return tmp_path


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa", "glm5_next"])
def test_an_fp8_checkpoint_trains_lora_with_its_experts_packed(kind, fp8_folder):
    model = type(build(kind)).from_pretrained(fp8_folder, experts_implementation="sparsemesh")
    stock, ours = adapt(unpacked(model)), adapt(patch(model))
    assert has_packed(ours)
    compare(stock, ours)


@pytest.mark.parametrize("kind", {"qwen4"}.intersection(GROUPED_MODELS))
def test_an_fp8_checkpoint_without_experts_loads_the_same_way(kind, fp8_folder):
    with pytest.warns(RuntimeWarning, match="has no experts"):
        model = type(build(kind)).from_pretrained(fp8_folder, experts_implementation="sparsemesh")
    assert PLAN in vars(model)  # Our loader read it. That of transformers would leave attention in FP8 on a GPU.
    assert_same(outputs(patch(copy.deepcopy(model)), IDS, MASK), outputs(model, IDS, MASK))


@pytest.mark.parametrize("kind", ["deepseek_v32"])
def test_an_fp8_checkpoint_that_transformers_dequantizes(kind, fp8_folder):
    stock = type(build(kind)).from_pretrained(fp8_folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    stock.set_experts_implementation("eager")
    compare(stock, patch(copy.deepcopy(stock)))


@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
def test_deepseek_v4_as_it_ships(kind):
    model = load(checkpoint("deepseek-v4"), dtype=torch.float32)
    stock, ids = unpacked(model), IDS % model.config.vocab_size
    with same_choices(stock, patch(model), MASK):
        assert_close(*(each(ids, attention_mask=MASK).logits[MASK.bool()] for each in (model, stock)))


@pytest.mark.newest_only
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, tmp_path, monkeypatch):
    modules = pytest.importorskip("bitsandbytes.nn.modules", reason="needs the dev extra")
    # On such a CPU it repacks 4-bit weights, and then takes only widths that 32 divides.
    monkeypatch.setattr(modules, "has_avx512bf16", lambda: False, raising=False)
    (plain := build("deepseek_v32", kv_lora_rank=64, index_topk=40, num_experts_per_tok=4)).save_pretrained(tmp_path)
    # In 8 bits each layer rounds its input too, so there only kv_b_proj is quantized, against its rounded weight.
    spared = [name for name, each in plain.named_modules() if type(each) is torch.nn.Linear and "kv_b" not in name]
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=spared if bits == 8 else None)
    stock, ours = (type(plain).from_pretrained(tmp_path, quantization_config=config, device_map="cpu") for _ in "ab")
    if bits == 8:
        for one, other in zip(plain.model.layers, stock.model.layers, strict=True):
            codes = other.self_attn.kv_b_proj.weight
            one.self_attn.kv_b_proj.weight.data = codes.data * codes.SCB[:, None] / 127
    stock, ours = adapt(stock if bits == 4 else plain, ["kv_b_proj"]), adapt(patch(ours), ["kv_b_proj"])
    assert f"{bits}bit" in type(ours.get_decoder().layers[0].self_attn.kv_b_proj).__name__.lower()
    assert_match(outputs(ours, IDS, MASK), outputs(stock, IDS, MASK), tolerance=1e-4 if bits == 4 else 1e-2)
