"""The families with grouped-query heads, against stock transformers, well past what they select."""

import copy
from itertools import pairwise

import peft
import pytest
import torch
from sparse_models import (
    GROUPED_MODELS,
    LENGTH,
    N_GRAMS,
    Reads,
    Squares,
    assert_close,
    assert_same,
    batch,
    build,
    outputs,
    pair,
    shared_pair,
    with_gradients,
)
from transformers import DynamicCache, StaticCache

from sparsemesh.hf import patch
from sparsemesh.hf.sparse import dense, padding, patching, recurrent, stretches
from sparsemesh.hf.sparse.indexer import Indexer

pytestmark = [pytest.mark.newest_only, pytest.mark.skipif(not GROUPED_MODELS, reason="needs a newer transformers")]
on_cpu = pytest.mark.usefixtures("plain_cpu")
every_model = pytest.mark.parametrize("kind", GROUPED_MODELS)
every_design = pytest.mark.parametrize("kind", ["qwen4_exp", "minimax_m3_vl", "kolibri1_1"])
SIZES = (21, 1, 3, 30, 7)


def compare(stock, ours, *inputs):
    assert any(isinstance(each, Indexer) for each in ours.modules())
    assert_same(outputs(ours, *inputs), outputs(stock, *inputs))


@on_cpu
@every_model
@pytest.mark.parametrize(
    "sizes", [{}, {"left": (0, 3, 35)}, {"left": (0, 1), "length": 2}], ids=["unpadded", "padded", "short"]
)
def test_logits_and_gradients_match(kind, sizes):
    compare(*shared_pair(kind), *batch(**sizes))


@pytest.mark.gpu
@every_model
def test_on_a_gpu_logits_and_gradients_match(kind):
    compare(*(model.cuda() for model in pair(kind)), *(each.cuda() for each in batch(left=(0, 3))))


@on_cpu
@every_design
def test_padding_on_the_right_changes_nothing(kind):
    """Stock's Kolibri takes all padding to be on the left, so it gets each row without the rest."""
    (stock, ours), (ids, mask) = shared_pair(kind), batch(left=(0, 6), right=(7, 9))
    stock.zero_grad()
    rows = [(ids[None, row, :end], mask[None, row, :end]) for row, end in enumerate((LENGTH - 7, LENGTH - 9))]
    logits = torch.cat([stock(*row, use_cache=False).logits[row[1].bool()] for row in rows])
    assert_same(outputs(ours, ids, mask), with_gradients(stock, logits))


@on_cpu
@pytest.mark.parametrize(("kind", "settings"), [
    ("qwen4_moe", N_GRAMS | {"indexer_compress_ratio": 1}),
    ("minimax_m3_vl", {"index_local_blocks": 0}),
    ("minimax_m3_vl", {"index_local_blocks": 2, "index_block_size": 3}),
    ("kolibri1_1", {"index_pool_size": 4, "index_num_local_tokens": 0}),
    ("kolibri1_1", {"index_pool_size": 64}),
])  # fmt: skip
def test_other_settings_with_scores_in_small_stretches(kind, settings, monkeypatch):
    monkeypatch.setattr(stretches, "SCORES_AT_ONCE", 1500)
    compare(*pair(kind, **settings), *batch(left=(0, 3)))


@on_cpu
@every_model
def test_no_document_sees_another(kind, monkeypatch):
    monkeypatch.setattr(recurrent, "_SHORTEST", 4)
    monkeypatch.setattr(stretches, "SCORES_AT_ONCE", 3000)
    (stock, ours), ids = shared_pair(kind), batch((0,), length=sum(SIZES))[0]
    stock.zero_grad()
    expected = with_gradients(
        stock, torch.cat([stock(each, use_cache=False).logits[0] for each in ids.split(SIZES, 1)])
    )
    positions, bounds = torch.cat([torch.arange(size) for size in SIZES])[None], torch.tensor([0, *SIZES]).cumsum(0)
    for marks in {"position_ids": positions}, {"cu_seq_lens_q": bounds}:
        ours.zero_grad()
        assert_same(with_gradients(ours, ours(ids, **marks).logits[0]), expected)


@on_cpu
@every_model
@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}], ids=["static", "beams"])
def test_generate_matches(kind, options):
    ids, mask = batch((0, 3, 18), length=22)
    options = options | {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected, found = (
        each.generate(ids, attention_mask=mask, suppress_tokens=[0], **options) for each in shared_pair(kind)
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))


@on_cpu
@every_design
@pytest.mark.parametrize(("static", "left"), [(False, (0, 0)), (False, (0, 3, 14)), (True, (0, 3, 14))])
@torch.no_grad()
def test_a_sequence_in_pieces_matches_stock_on_the_whole_and_decoding_reads_nothing_back(
    kind, static, left, monkeypatch
):
    monkeypatch.setattr("sparsemesh.hf.sparse.cache.GROWTH", 8)
    monkeypatch.setattr(dense, "_MASKED_AT_ONCE", 4)
    (stock, ours), (ids, mask) = shared_pair(kind), batch(left)
    cache = StaticCache(ours.config, LENGTH + 2) if static else DynamicCache(config=ours.config)
    cuts = pairwise((0, 1, 2, 11, 22, 23, 24, 35, LENGTH))
    found = torch.cat([ours(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in cuts], 1)
    assert_close(found[mask.bool()], stock(ids, attention_mask=mask).logits[mask.bool()])

    monkeypatch.setattr(padding, "_is_free_to_read", lambda _: False)
    monkeypatch.setattr("sparsemesh.hf.experts.forward.fused_moe", lambda hidden, *_, **__: hidden)  # A CPU's reads.
    with Reads() as reads:
        ours(ids[:, -1:], torch.cat((mask, mask[:, -1:]), 1), mask.sum(1, keepdim=True), past_key_values=cache)
    assert reads.count == 0


@on_cpu
@every_design
def test_rejected_drafts_are_cropped(kind):
    (stock, ours), ids = shared_pair(kind), batch((0,), length=12)[0].repeat(1, 2)
    options = {"max_new_tokens": 6, "suppress_tokens": [0]}
    assert torch.equal(ours.generate(ids, prompt_lookup_num_tokens=3, **options), stock.generate(ids, **options))


@on_cpu
@every_model
def test_lora_on_all_linear_layers_trains_as_in_stock_under_checkpointing(kind):
    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    stock, ours = map(adapt, pair(kind))
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    compare(stock, ours, *batch(left=(0, 3)))
    assert all(each.grad is not None for each in ours.parameters() if each.requires_grad)


@on_cpu
@every_design
def test_no_tensor_is_quadratic(kind):
    ids, mask = batch(left=(3,), length=500)
    for model, is_quadratic in zip(pair(kind, indexer_n_heads=2, num_attention_heads=4), (True, False), strict=True):
        with Squares(130) as squares:
            outputs(model, ids, mask)
            model.generate(ids, attention_mask=mask, max_new_tokens=1, cache_implementation="static")
        assert bool(squares.shapes) == is_quadratic


@on_cpu
@every_design
def test_under_autocast_it_trains_and_caches_that_dtype(kind):
    ours, (ids, mask) = shared_pair(kind)[1], batch(left=(0, 3))
    with torch.autocast("cpu", torch.bfloat16):
        found, layer = outputs(ours, ids, mask), ours(ids, attention_mask=mask).past_key_values.layers[1]
    assert all(each.isfinite().all() for each in found.values())
    assert {each.dtype for each in (layer.keys, layer.values, *layer.compressed_states.values())} == {torch.bfloat16}


@on_cpu
@every_design
def test_an_untested_release_is_rehearsed(kind, monkeypatch):
    monkeypatch.setattr(patching, "NEWEST_TESTED", "5.0")
    assert any(isinstance(each, Indexer) for each in patch(build(kind)).modules())


@on_cpu
def test_what_would_be_wrong_is_refused():
    ids = batch()[0]
    for stock, ours in map(shared_pair, ("qwen4", "kolibri1_1")):
        with pytest.raises(ValueError, match="set up for an unpatched model"):
            ours(ids, past_key_values=stock(ids).past_key_values)
    with pytest.raises(ValueError, match="leave indexer_loss out"):
        patch(ours, indexer_loss=1.0)
    checkpointed = copy.deepcopy(ours).train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        checkpointed(ids)


@on_cpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_minimax_with_no_indexed_layer_keeps_its_attention():
    stock, ours = pair("minimax_m3_vl", layer_types=["full_attention"] * 2)
    assert type(ours.model.layers[0].self_attn) is type(stock.model.layers[0].self_attn)
    assert ours.config._experts_implementation == "sparsemesh"


@every_design
def test_on_the_kernels_too(kind, device):
    settings = {"kv_source_layers": [0, 1], "index_layers": [1], "mlp_only_layers": [0]} if kind == "kolibri1_1" else {}
    short = settings | {"num_hidden_layers": 2, "layer_types": build(kind).config.layer_types[:2]}
    stock, ours = (model.to(device) for model in pair(kind, **short))
    ours.set_experts_implementation("eager")  # The interpreter is slow, and the experts have their own tests.
    compare(stock, ours, *(each.to(device) for each in batch(left=(1,), length=LENGTH if device == "cuda" else 15)))
