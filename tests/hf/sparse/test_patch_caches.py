"""Generation with a patched model, and what its caches hold."""

import copy
from itertools import pairwise

import pytest
import torch
from sparse_models import (
    LATENT,
    LENGTH,
    MODELS,
    SKIPS_PADDING,
    Reads,
    assert_close,
    batch,
    closest_call,
    needs,
    pair,
    shared_pair,
)
from transformers import DynamicCache, StaticCache

from sparsemesh.hf.sparse import indexer, padding
from sparsemesh.hf.sparse.cache import pooled_keys
from sparsemesh.hf.sparse.releases import index_rows

every_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture(autouse=True)
def _inference(plain_cpu):
    with torch.no_grad():
        yield


def new_cache(model, static=False):
    return StaticCache(model.config, LENGTH + 2) if static else DynamicCache(config=model.config)


def in_pieces(model, ids, mask, cache, cuts):
    parts = [
        model(ids[:, start:end], attention_mask=None if mask.all() else mask[:, :end], past_key_values=cache).logits
        for start, end in pairwise(cuts)
    ]
    return torch.cat(parts, 1)


@every_model
@pytest.mark.parametrize(("left", "options"), [
    ((0, 0), {}),
    ((0, 3, 18), {}),
    ((0, 3, 18), {"cache_implementation": "static"}),
    ((0, 3), {"num_beams": 3}),
], ids=["unpadded", "padded", "static", "beams"])  # fmt: skip
def test_generate_matches(kind, left, options):
    ids, mask = batch(left, length=22)
    options = options | {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    options["suppress_tokens"] = [0]  # Padding's embedding is zero, so all its scores would tie.
    stock, ours = copy.deepcopy(shared_pair(kind))  # A vision-language model remembers its last positions.
    with closest_call(stock) as gaps:
        expected = stock.generate(ids, attention_mask=mask, **options)
    assert min(gaps) > 1e-5, "stock's scores have a near tie, so either choice would be right: use other tokens"
    found = ours.generate(ids, attention_mask=mask, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))


@every_model
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("left", [(0, 0), (0, 3, 14)], ids=["unpadded", "padded"])
def test_a_sequence_in_pieces_matches_stock_on_the_whole(kind, static, left, monkeypatch):
    monkeypatch.setattr("sparsemesh.hf.sparse.cache.GROWTH", 8)
    (stock, ours), (ids, mask) = shared_pair(kind), batch(left)
    found = in_pieces(ours, ids, mask, new_cache(ours, static), (0, 1, 2, 11, 22, 23, 24, 25, 35, LENGTH))
    assert_close(found[mask.bool()], stock(ids, attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("kind", [needs("deepseek_v4"), needs("dots3_note"), needs("kolibri1_1")])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_window_of_one_token_sees_no_cached_one(kind, static):
    (stock, ours), (ids, mask) = pair(kind, sliding_window=1), batch((0, 3), length=12)
    found = in_pieces(ours, ids, mask, new_cache(ours, static), (0, 1, 7, 8, 12))
    assert_close(found[mask.bool()], stock(ids, attention_mask=mask, use_cache=False).logits[mask.bool()])


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa", "glm5_next"])
def test_the_cache_holds_the_latent(kind):
    (stock, ours), (ids, _) = shared_pair(kind), batch()
    theirs, layer = (model(ids).past_key_values.layers[1] for model in (stock, ours))
    attention = ours.get_decoder().layers[1].self_attn
    assert layer.keys.shape == (2, 1, LENGTH, LATENT + attention.qk_rope_head_dim)
    keys, values = attention.expand_kv(layer.keys[..., :LATENT], layer.keys[..., LATENT:])
    is_expanded = theirs.keys.shape[1] > 1  # Later releases keep the latent too, in two parts.
    expected = (theirs.keys, theirs.values) if is_expanded else attention.expand_kv(theirs.keys, theirs.values)
    assert_close(keys, expected[0])
    assert_close(values, expected[1])
    assert layer.values.shape[3] == (4 if kind == "glm5_next" else 0)  # A quarter of a pooled key, rounded up.
    if kind == "glm_moe_dsa":
        assert index_rows(layer) is None
    elif index_rows(theirs).shape[1] == LENGTH:
        assert_close(index_rows(layer), index_rows(theirs)[..., :28])
    else:  # Later releases keep only the pools.
        assert_close(pooled_keys(layer, 4, 14), index_rows(theirs)[:, : LENGTH // 4])


def test_a_cache_can_be_cropped_forked_and_thinned():
    (stock, ours), (ids, mask) = shared_pair("glm_moe_dsa"), batch((0, 3, 5))
    expected, cache = stock(ids, attention_mask=mask).logits, new_cache(ours)
    in_pieces(ours, torch.cat((ids[:, :20], ids.flip(1)), 1), mask, cache, (0, 30))
    cache.crop(-10)
    in_pieces(ours, ids, mask, cache, (20, 25))
    deep, shallow = copy.deepcopy(cache), copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    in_pieces(ours, ids, mask, cache, (25, 30))
    in_pieces(ours, ids.flip(1), mask, shallow, (25, 30))
    assert_close(in_pieces(ours, ids, mask, cache, (30, LENGTH)), expected[:, 30:])
    deep.batch_select_indices(torch.tensor([2, 0]))
    assert_close(in_pieces(ours, ids[[2, 0]], mask[[2, 0]], deep, (25, 26, LENGTH)), expected[[2, 0], 25:])


@pytest.mark.skipif(not SKIPS_PADDING, reason="older releases keep a DynamicCache's length")
def test_a_dynamic_cache_that_held_padding_can_be_reset():
    (stock, ours), (ids, mask) = shared_pair("deepseek_v32"), batch((5, 0))
    ours(ids, attention_mask=batch((4, 9))[1], past_key_values=(cache := new_cache(ours)))
    cache.reset()
    found = in_pieces(ours, ids, mask, cache, (0, 20, LENGTH))
    assert_close(found[mask.bool()], stock(ids, attention_mask=mask).logits[mask.bool()])


@every_model
def test_a_static_cache_can_be_reset(kind):
    (stock, ours), (ids, mask) = shared_pair(kind), batch()
    cache = new_cache(ours, static=True)
    ours(ids, attention_mask=batch((4, 9))[1], past_key_values=cache)
    cache.reset()
    assert_close(in_pieces(ours, ids, mask, cache, (0, 20, LENGTH)), stock(ids).logits)


def test_a_cache_from_inference_mode_continues_outside_it():
    (stock, ours), (ids, mask) = shared_pair("deepseek_v32"), batch()
    with torch.inference_mode():
        cache = ours(ids[:, :20]).past_key_values
    assert_close(in_pieces(ours, ids, mask, cache, (20, LENGTH)), stock(ids).logits[:, 20:])


def test_gradients_flow_through_the_cache():
    (ids, mask), gradients = batch(), []
    for model in shared_pair("deepseek_v32"):
        with torch.enable_grad():
            loss = in_pieces(model, ids, mask, new_cache(model), (0, 20, LENGTH)).square().sum()
        gradients += torch.autograd.grad(loss, model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight)
    assert_close(*gradients)


def test_a_decode_step_pools_one_pool_copies_no_cache_and_reads_nothing_back(monkeypatch):
    ours, (ids, mask) = pair("glm5_next", mlp_layer_types=["dense"] * 3)[1], batch((0, 3))
    cache = ours(ids[:, :-1], mask[:, :-1]).past_key_values
    layer, pooled, pool_keys = cache.layers[1], [], indexer.pool_keys
    before = layer.keys, layer.values, index_rows(layer)
    monkeypatch.setattr(indexer, "pool_keys", lambda *call: pooled.append(call[0].shape[1]) or pool_keys(*call))
    monkeypatch.setattr(padding, "_is_free_to_read", lambda _: False)
    with Reads() as reads:
        ours(ids[:, -1:], mask, past_key_values=cache)
    assert pooled == [4]
    assert reads.count == 0
    for old, new in zip(before, (layer.keys, layer.values, index_rows(layer)), strict=True):
        assert old.data_ptr() == new.data_ptr()


@every_model
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_no_familys_decode_step_reads_anything_back(kind, static, monkeypatch):
    ours, (ids, mask) = shared_pair(kind)[1], batch((0, 3))
    cache, positions = new_cache(ours, static), torch.tensor([[LENGTH - 1], [LENGTH - 4]])
    ours(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
    monkeypatch.setattr(padding, "_is_free_to_read", lambda _: False)
    monkeypatch.setattr("sparsemesh.hf.experts.forward.fused_moe", lambda hidden, *_, **__: hidden)  # A CPU's reads.
    with Reads() as reads:
        ours(ids[:, -1:], attention_mask=mask, position_ids=positions, past_key_values=cache)
    assert reads.count == 0


@pytest.mark.parametrize("kind", [needs("deepseek_v4"), needs("mistral_large4"), needs("dots3_note")])
def test_rejected_drafts_are_cropped(kind):
    (stock, ours), ids = shared_pair(kind), batch((0,), length=12)[0].repeat(1, 2)
    options = {"max_new_tokens": 8, "suppress_tokens": [0]}
    assert torch.equal(ours.generate(ids, prompt_lookup_num_tokens=3, **options), stock.generate(ids, **options))


@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
def test_deepseek_v4_keeps_stocks_cache(kind):
    (stock, ours), (ids, mask) = shared_pair(kind), batch()
    expected = stock(ids).logits
    for first, second in ((stock, ours), (ours, stock)):
        in_pieces(first, ids, mask, cache := new_cache(first), (0, 22))
        assert_close(in_pieces(second, ids, mask, cache, (22, 23, LENGTH)), expected[:, 22:])


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm5_next"])
def test_decoding_from_a_static_cache_compiles_once(kind):
    (stock, ours), (ids, mask) = shared_pair(kind), batch((0, 3))
    expected, cache, graphs = stock(ids, attention_mask=mask).logits, new_cache(ours, static=True), []
    ours(ids[:, :32], mask[:, :32], past_key_values=cache)
    torch.compiler.reset()
    step = torch.compile(ours.__call__, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for end in range(33, LENGTH):
        inputs = ours.prepare_inputs_for_generation(
            ids[:, :end], next_sequence_length=1, past_key_values=cache, attention_mask=mask[:, :end]
        )
        assert_close(step(**inputs).logits[:, 0], expected[:, end - 1])
    assert len(graphs) == 1
