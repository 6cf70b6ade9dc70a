"""Packed and padding-free batches, against each document alone in stock transformers."""

import copy
from unittest import mock

import pytest
import torch
from sparse_models import MODELS, TOP_K, assert_close, assert_same, batch, needs, pair, shared_pair, with_gradients
from transformers import DataCollatorWithFlattening, DynamicCache

from sparsemesh.hf import patch
from sparsemesh.hf.compiled import backend
from sparsemesh.hf.sparse import recurrent, within

SIZES = (21, 1, 3, 30, 7)
"""Some are well past the top-k, some shorter than a pool or a window, and the others start in the middle of a pool."""
IDS = batch((0,), length=sum(SIZES))[0]
POSITIONS = torch.cat([torch.arange(size) for size in SIZES])[None]
BOUNDS = torch.tensor([0, *SIZES]).cumsum(0).int()
KINDS = ["deepseek_v32", "glm5_next", needs("deepseek_v4")]
on_cpu = pytest.mark.usefixtures("plain_cpu")


def alone(stock, documents):
    stock.zero_grad()
    return with_gradients(stock, torch.cat([stock(each[None], use_cache=False).logits[0] for each in documents]))


def together(model, real=..., **arguments):
    model.zero_grad()
    return with_gradients(model, model(**arguments).logits[real].flatten(0, -2))


@on_cpu
@pytest.mark.parametrize("kind", MODELS)
def test_no_document_sees_another(kind, monkeypatch):
    monkeypatch.setattr(recurrent, "_SHORTEST", 4)
    stock, ours = shared_pair(kind)
    expected = alone(stock, IDS[0].split(SIZES))
    assert_same(together(ours, input_ids=IDS, position_ids=POSITIONS), expected)
    assert_same(together(ours, input_ids=IDS, cu_seq_lens_q=BOUNDS), expected)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_on_the_kernels_too(kind, device):
    dense = {"mlp_layer_types": ["dense"] * 3} if kind == "glm5_next" else {}
    stock, ours = (model.to(device) for model in pair(kind, **dense))
    ours.set_experts_implementation("eager")  # The interpreter is slow, and the experts have their own tests.
    sizes = SIZES if device == "cuda" else (3, 17)
    ids, bounds = IDS[:, : sum(sizes)].to(device), torch.tensor([0, *sizes], device=device).cumsum(0)
    assert_same(together(ours, input_ids=ids, cu_seq_lens_q=bounds), alone(stock, ids[0].split(sizes)))


@on_cpu
@pytest.mark.newest_only
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding_free", [True, False])
def test_trls_packed_rows(kind, padding_free):
    sft = pytest.importorskip("trl.trainer.sft_trainer", reason="needs the dev extra")
    collate = sft.DataCollatorForLanguageModeling(0, padding_free=padding_free, pad_to_multiple_of=8)
    rows = IDS[0].split((25, 37))
    inputs = collate(
        [
            {"input_ids": row.tolist(), "seq_lengths": sizes}
            for row, sizes in zip(rows, (SIZES[:3], SIZES[3:]), strict=True)
        ]
    )
    del inputs["labels"]
    stock, ours = shared_pair(kind)
    assert_same(together(ours, inputs["input_ids"] != 0, **inputs), alone(stock, IDS[0].split(SIZES)))


@on_cpu
@pytest.mark.parametrize("flags", [{}, {"return_flash_attn_kwargs": True}, {"return_seq_idx": True}], ids=str)
def test_transformers_collator_gives_the_documents_loss(flags):
    stock, ours = shared_pair("glm5_next")
    documents = [each for each in IDS[0].split(SIZES) if len(each) > 1]
    found = ours(**DataCollatorWithFlattening(**flags)([{"input_ids": each.tolist()} for each in documents]))
    losses = [stock(each[None], labels=each[None]).loss * (len(each) - 1) for each in documents]
    assert_close(found.loss, sum(losses) / sum(len(each) - 1 for each in documents))
    assert found.past_key_values is None


@on_cpu
@pytest.mark.parametrize("kind", [*KINDS, needs("dots3_note")])
def test_rows_that_are_packed_differently_padded_and_checkpointed(kind):
    stock, ours = shared_pair(kind)
    ours = copy.deepcopy(ours).train()
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ids, mask = batch(left=(5, 0), right=(0, 2))
    sizes = (13, 19, 26, 9)
    positions = torch.zeros_like(ids).masked_scatter(mask.bool(), torch.cat([torch.arange(size) for size in sizes]))
    found = together(ours, mask.bool(), input_ids=ids, attention_mask=mask, position_ids=positions)
    assert_same(found, alone(stock, ids[mask.bool()].split(sizes)))


@on_cpu
@pytest.mark.parametrize(("pool", "tail"), [(4, False), (3, True)])
def test_other_pools(pool, tail):
    stock, ours = pair("glm5_next", index_kpool=pool, index_topk=12, index_kpool_always_select_tail=tail)
    documents = IDS[0].split(SIZES)
    found = ours(IDS, position_ids=POSITIONS).logits[0].split(SIZES)
    for document, logits in zip(documents, found, strict=True):
        assert_close(logits, stock(document[None]).logits[0])


@on_cpu
def test_with_a_mask_positions_that_fall_begin_a_document_and_a_gap_does_not():
    (stock, ours), mask = shared_pair("deepseek_v32"), torch.ones_like(IDS[:, :30])
    positions = torch.cat([torch.arange(2, 9), torch.arange(40, 51), torch.arange(2, 14)])[None]
    parts = zip(*(each.split((18, 12), 1) for each in (IDS[:, :30], mask, positions)), strict=True)
    assert_close(ours(IDS[:, :30], mask, positions).logits, torch.cat([stock(*each).logits for each in parts], 1))


@on_cpu
@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize("kind", [needs("hy_v4_vl")])
def test_positions_with_several_axes(kind, axes):
    stock, ours = shared_pair(kind)
    positions = POSITIONS.repeat(axes, 1, 1)
    positions[-3, :, 5:9] = 5  # As an image's tokens share their time.
    found = ours(IDS, position_ids=positions).logits
    parts = zip(IDS.split(SIZES, 1), positions.split(SIZES, 2), strict=True)
    assert_close(found, torch.cat([stock(ids, position_ids=own).logits for ids, own in parts], 1))


@on_cpu
@pytest.mark.newest_only
def test_one_compiled_graph_serves_any_documents(monkeypatch):
    graphs = []
    monkeypatch.setattr(backend, "lower", lambda graph, *_: graphs.append(graph) or graph.forward)
    stock, ours = pair("deepseek_v32", first_k_dense_replace=0)
    patch(ours, compile=True).train()
    for sizes in (SIZES, (20, 25), (41,)):
        ids, bounds = IDS[:, : sum(sizes)], torch.tensor([0, *sizes]).cumsum(0)
        found = together(ours, input_ids=ids, cu_seq_lens_q=bounds, max_length_q=max(sizes))
        assert_same(found, alone(stock, ids[0].split(sizes)))
    assert len(graphs) == 1


@on_cpu
def test_only_documents_past_the_top_k_are_scored_and_only_against_their_own_keys():
    with mock.patch.object(within, "select_keys", wraps=within.select_keys) as select:
        shared_pair("deepseek_v32")[1](IDS, position_ids=POSITIONS)
    assert [call.args[1].shape[1] for call in select.call_args_list] == [size for size in SIZES if size > TOP_K] * 2


@on_cpu
@pytest.mark.parametrize(("arguments", "cause"), [
    ({"cu_seq_lens_q": BOUNDS[:-1]}, "must rise from 0 to 62"),
    ({"cu_seq_lens_q": BOUNDS[[0, 2, 1, 5]]}, "must rise"),
    ({"cu_seq_lens_q": BOUNDS.float()}, "must rise"),
    ({"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS[[0, 5]]}, "cu_seq_lens_k differs"),
    ({"cu_seq_lens_q": BOUNDS, "input_ids": IDS.view(2, -1)}, "spans two rows"),
    ({"seq_idx": BOUNDS}, r"seq_idx must be a tensor of \[1, 62\]"),
    ({"cu_seq_lens_q": BOUNDS, "past_key_values": True}, "cannot share a KV cache"),
    ({"position_ids": POSITIONS, "past_key_values": True}, "cannot share a KV cache"),
])  # fmt: skip
def test_documents_that_cannot_be_read_or_kept_apart_are_refused(arguments, cause):
    ours = shared_pair("deepseek_v32")[1]
    cache = {"past_key_values": DynamicCache(config=ours.config)} if "past_key_values" in arguments else {}
    with pytest.raises(ValueError, match=cause):
        ours(**{"input_ids": IDS} | arguments | cache)


@on_cpu
def test_code_that_cannot_read_the_positions_asserts_that_they_are_one_documents(monkeypatch):
    ours = shared_pair("deepseek_v32")[1]
    monkeypatch.setattr("sparsemesh.hf.sparse.padding.is_capturing", lambda _: True)
    ours(IDS, position_ids=torch.arange(IDS.shape[1])[None])
    with pytest.raises(RuntimeError, match="pass cu_seq_lens_q too"):
        ours(IDS, position_ids=POSITIONS)
