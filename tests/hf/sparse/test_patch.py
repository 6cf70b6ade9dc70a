"""What `patch` changes, what it leaves alone, and what it refuses."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from sparse_models import (
    COARSE,
    LATENT_MODELS,
    LENGTH,
    MODELS,
    SELECTING,
    SLIDING,
    assert_close,
    batch,
    build,
    needs,
    pair,
    shared_pair,
)
from torch import nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from sparsemesh.hf import patch
from sparsemesh.hf.sparse import indexer, padding
from sparsemesh.hf.sparse.releases import SPARSE

pytestmark = pytest.mark.usefixtures("plain_cpu")
every_model = pytest.mark.parametrize("kind", MODELS)
IDS, MASK = batch((0, 3))


def is_patched(model):
    with mock.patch.object(indexer, "select_keys", wraps=indexer.select_keys) as select:
        model(IDS)
    return select.called


@every_model
def test_a_checkpoint_opens_in_stock(kind, tmp_path):
    stock, ours = shared_pair(kind)
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.save_pretrained(tmp_path)
    assert "sparsemesh" not in (tmp_path / "config.json").read_text()
    loaded = type(stock).from_pretrained(tmp_path)
    assert not is_patched(loaded)
    assert_close(loaded(IDS).logits, stock(IDS).logits)


@every_model
def test_patching_twice_changes_nothing_and_spares_other_models(kind):
    model = build(kind)
    sibling = type(model)(model.config)
    assert patch(model) is model
    config, once = model.config, model(IDS, attention_mask=MASK).logits
    hooks = dict(model.get_decoder()._forward_pre_hooks)
    assert torch.equal(patch(model)(IDS, attention_mask=MASK).logits, once)
    assert model.get_decoder()._forward_pre_hooks == hooks
    assert model.config is config
    assert model.get_decoder().config is config.get_text_config()
    assert not is_patched(sibling)
    assert sibling.config.get_text_config()._experts_implementation == "eager"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(clone):
    ours = pair("deepseek_v32")[1]
    expected, twin = ours(IDS, MASK).logits, clone(ours)
    for parameter in ours.parameters():
        nn.init.zeros_(parameter)
    assert is_patched(twin)
    assert torch.equal(twin(IDS, MASK).logits, expected)


def test_the_text_model_alone_with_embeddings_and_hidden_states():
    stock = build("glm5_next").get_decoder()
    ours, embeddings = patch(copy.deepcopy(stock)), stock.embed_tokens(IDS)
    found, expected = (
        model(None, MASK, inputs_embeds=embeddings, output_hidden_states=True) for model in (ours, stock)
    )
    assert ours.config._experts_implementation == "sparsemesh"
    for mine, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(mine[MASK.bool()], theirs[MASK.bool()])


def test_a_layer_wrapped_for_a_device_map_is_patched():
    model = build("deepseek_v32")
    attention = model.model.layers[-1].self_attn
    attention._old_forward = attention.forward
    attention.forward = lambda **arguments: attention._old_forward(**arguments)
    assert is_patched(patch(model))


def test_an_unknown_model_is_refused_by_name():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=1))
    with pytest.raises(ValueError, match="got llama"):
        patch(model)
    with pytest.raises(TypeError, match="got str"):
        patch("deepseek_v32")


def test_a_refused_model_is_left_as_it_was():
    model = build("deepseek_v32")
    attention = model.model.layers[-1].self_attn
    attention.forward = partial(type(attention).forward, attention)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn is a customised"):
        patch(model)
    assert not is_patched(model)
    model.hf_quantizer, model.is_quantized, model.quantization_method = object(), True, "fp8"
    with pytest.raises(ValueError, match=r'quantized with fp8: .*experts_implementation="sparsemesh"'):
        patch(model)


class Adapted(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(("alter", "cause"), [
    (lambda linear: setattr(linear, "__class__", Adapted), "Adapted"),
    (lambda linear: linear.register_forward_hook(lambda _, __, out: 2 * out), "hooks"),
    (lambda linear: setattr(linear, "bias", nn.Parameter(torch.ones(linear.out_features))), "bias"),
])  # fmt: skip
def test_a_kv_b_proj_that_may_not_be_linear_is_refused_before_or_after_patching(alter, cause):
    stock, ours = pair("deepseek_v32")
    for model, call in ((stock, patch), (ours, is_patched)):
        alter(model.model.layers[1].self_attn.kv_b_proj)
        with pytest.raises(ValueError, match=f"kv_b_proj .*{cause}.* merging the adapter"):
            call(model)


def test_a_parametrized_kv_b_proj_is_honoured():
    stock, ours = pair("deepseek_v32")
    for model in (stock, ours):
        parametrize.register_parametrization(model.model.layers[1].self_attn.kv_b_proj, "weight", nn.Softplus())
    assert_close(ours(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm5_next", needs("deepseek_v4")])
@pytest.mark.parametrize(("arguments", "cause"), [
    ({"output_attentions": True}, "output_attentions"),
    ({"is_causal": False}, "always causal"),
    ({"attention_mask": torch.ones(2, 1, LENGTH, LENGTH)}, "is 4D"),
    ({"attention_mask": {SPARSE: MASK}}, "is a dict"),
    ({"attention_mask": MASK[:, 1:]}, r"must be \[2, 37\]"),
    ({"attention_mask": MASK * (torch.arange(LENGTH) != 9)}, "holes"),
    ({"past_key_values": DynamicCache()}, r"DynamicCache\(config=model.config\)"),
])  # fmt: skip
def test_what_cannot_be_honoured_is_refused(kind, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        shared_pair(kind)[1](IDS, **arguments)


def test_dropout_is_refused_only_in_training():
    ours = pair("deepseek_v32", attention_dropout=0.1)[1]
    ours(IDS)
    with pytest.raises(ValueError, match=r"attention_dropout=0\.0"):
        ours.train()(IDS)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_after_right_padding_is_refused(cache):
    ids, mask = batch(right=(0, 4))
    with pytest.raises(ValueError, match="pad on the left"):
        shared_pair("deepseek_v32")[1].generate(ids, attention_mask=mask, max_new_tokens=2, cache_implementation=cache)


@pytest.mark.parametrize("kind", LATENT_MODELS)
def test_stocks_cache_is_refused(kind):
    stock, ours = shared_pair(kind)
    with pytest.raises(ValueError, match="set up for an unpatched model"):
        ours(IDS, past_key_values=stock(IDS).past_key_values)


def test_a_cache_that_does_not_fit_the_call_is_refused():
    ours = shared_pair("deepseek_v32")[1]
    with pytest.raises(ValueError, match="the KV cache holds padding"):
        ours(IDS, past_key_values=ours(IDS, MASK).past_key_values)
    with pytest.raises(ValueError, match="as it did before"):
        ours(IDS[:, -1:], MASK, past_key_values=ours(IDS[:, :-1]).past_key_values)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm5_next", needs("mistral_large4"), needs("dots3_note")])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("later", [(0, 9), (0, 2), (3, 5), (5, 0)], ids=str)
def test_a_mask_that_changes_for_cached_tokens_is_refused(kind, static, later):
    ours, (ids, mask) = shared_pair(kind)[1], batch((0, 5))
    cache = StaticCache(ours.config, LENGTH) if static else DynamicCache(config=ours.config)
    ours(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
    with pytest.raises(ValueError, match="as it did before"):
        ours(ids[:, -1:], attention_mask=batch(later)[1], past_key_values=cache)


def test_going_round_the_models_call_is_refused():
    with pytest.raises(ValueError, match="call the model itself"):
        shared_pair("deepseek_v32")[1].model.forward(IDS)


@pytest.mark.parametrize(("kind", "settings", "cause"), [
    ("dots3_note", {"use_dsa": None, "layer_types": [SLIDING, SPARSE, "full_attention"]}, "layer_types are .*full_att"),
    ("deepseek_v4", {"compress_rates": {SELECTING: 20, COARSE: 30}}, "compress_rates are above the selector's 16"),
    ("glm5_next", {"index_kpool": 20, "index_topk": 20}, "index_kpool is above the selector's 16"),
])  # fmt: skip
def test_a_config_that_we_cannot_run_keeps_its_attention_and_says_so(kind, settings, cause):
    if kind not in MODELS:
        pytest.skip("needs a newer transformers")
    with pytest.warns(RuntimeWarning, match=f"keeps transformers' own attention.*{cause}"):
        stock, ours = pair(kind, **settings)
    assert not is_patched(ours)
    ids, mask = batch((0, 3))
    padded = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    assert_close(ours(ids, **padded).logits, stock(ids, **padded).logits)
    with pytest.raises(ValueError, match=f"give each document its own row.*{cause}"):
        ours(ids, position_ids=torch.arange(ids.shape[1])[None] % 20)


@pytest.mark.parametrize("kind", [needs("dots3_note")])
def test_a_model_with_no_indexer_packs_documents_as_stock_does(kind):
    (stock, ours), call = pair(kind, use_dsa=False), {"position_ids": torch.arange(IDS.shape[1])[None] % 20}
    assert_close(ours(IDS, **call, use_cache=False).logits, stock(IDS, **call, use_cache=False).logits)


def test_an_assertion_on_the_device_has_a_message_that_a_gpu_takes(monkeypatch):
    monkeypatch.setattr(torch, "_assert_async", lambda holds, message: said.append(message))
    said = []
    for message in (padding._MISFIT, "long " * 100):
        padding.require(torch.tensor(True), message, wait=False)
    assert [len(each) < 255 for each in said] == [True, True]
    assert said[0].endswith("so pad on the left to generate")
