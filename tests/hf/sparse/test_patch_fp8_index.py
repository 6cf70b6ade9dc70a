"""`patch(model, fp8_index=True)`: the indexer selects and caches in FP8."""

import copy
from itertools import pairwise
from unittest import mock

import pytest
import torch
from sparse_models import GROUPED_MODELS, MODELS, TOP_K, assert_close, batch, build, indexers, shared_pair
from transformers import DynamicCache, StaticCache

from sparsemesh import quantize_index, simulate
from sparsemesh.hf import patch
from sparsemesh.hf.sparse import indexer
from sparsemesh.hf.sparse.padding import Padding
from sparsemesh.hf.sparse.patching import family_of
from sparsemesh.hf.sparse.releases import index_rows
from sparsemesh.sim.mesh.files import built_in_names

POOLING = [kind for kind in MODELS if kind in ("glm5_next", "deepseek_v4")] + GROUPED_MODELS
LENGTH = 20
pytestmark = pytest.mark.usefixtures("plain_cpu")


def in_fp8(kind, **options):
    return patch(copy.deepcopy(shared_pair(kind)[1]), fp8_index=True, **options)


def rounding_by_hand(q, keys, *rest, select=indexer.select):
    rounded = (quantize_index(each, hadamard=True) for each in (q, keys))
    return select(*(codes.float() * scales[..., None] for codes, scales in rounded), *rest)


@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind not in POOLING])
@torch.no_grad()
def test_any_cache_gives_what_rounding_the_queries_and_keys_by_hand_does(kind):
    plain, ours, (ids, mask) = shared_pair(kind)[1], in_fp8(kind), batch((0, 3), length=LENGTH)
    with mock.patch.object(indexer, "select", rounding_by_hand):
        expected = plain(ids, attention_mask=mask, use_cache=False).logits[mask.bool()]
    for cache in DynamicCache(config=ours.config), StaticCache(ours.config, LENGTH + 2):
        parts = [
            ours(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for start, end in pairwise((0, LENGTH - 1, LENGTH))
        ]
        assert_close(torch.cat(parts, 1)[mask.bool()], expected)
        rows = index_rows(cache.layers[indexers(ours)[0].layer_idx])
        assert (rows.dtype, rows.shape[2]) == (torch.uint8, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 128], ids=["portable", "real width"])
@torch.no_grad()
def test_on_a_gpu_a_prompt_and_a_step_give_what_the_cpu_does(width):
    ours = patch(build("deepseek_v32", index_head_dim=width, index_n_heads=64), fp8_index=True)
    ids = batch(length=LENGTH)[0]
    expected, prompt = ours(ids).logits, ours.cuda()(ids[:, :-1].cuda())
    step = ours(ids[:, -1:].cuda(), past_key_values=prompt.past_key_values)
    assert_close(torch.cat([prompt.logits, step.logits], 1).cpu(), expected)


@torch.no_grad()
def test_it_is_off_by_default_and_a_cache_keeps_its_setting():
    ours, ids = in_fp8("deepseek_v32"), batch(length=LENGTH)[0]
    rounded, plain = patch(ours)(ids), shared_pair("deepseek_v32")[1](ids)
    assert torch.equal(rounded.logits[:, :TOP_K], plain.logits[:, :TOP_K])
    assert not torch.equal(rounded.logits, plain.logits)
    for setting, other in (True, plain), (False, rounded):
        with pytest.raises(ValueError, match=f"set up with fp8_index={not setting}"):
            patch(ours, fp8_index=setting)(ids[:, :1], past_key_values=other.past_key_values)
        assert other.past_key_values.get_seq_length() == LENGTH
    assert torch.equal(ours(ids).logits, plain.logits)


def test_beams_carry_their_scales_along():
    (ids, mask), options = batch((0, 3), length=12), {"num_beams": 2, "max_new_tokens": 4, "suppress_tokens": [0]}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(indexer, "select", rounding_by_hand):
        expected = shared_pair("deepseek_v32")[1].generate(ids, **options)
    assert_close(torch.stack(in_fp8("deepseek_v32").generate(ids, **options).logits), torch.stack(expected.logits))


@pytest.mark.newest_only
@torch.no_grad()
def test_a_traced_indexer_is_one_graph_that_never_names_e4m3():
    def backend(graph, inputs):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        dtypes.update(each.dtype for each in values if isinstance(each, torch.Tensor))
        return graph

    own, dtypes = indexers(in_fp8("deepseek_v32"))[0], set()
    arguments = torch.randn(1, 12, 32), torch.randn(1, 12, 20), None, Padding(), None, 0
    assert torch.equal(torch.compile(own, backend=backend, fullgraph=True)(*arguments), own(*arguments))
    assert (torch.uint8 in dtypes, torch.float8_e4m3fn in dtypes) == (True, False)


def test_the_simulator_charges_for_its_selection():
    ours, ids = in_fp8("deepseek_v32"), batch(length=LENGTH)[0]
    result = simulate(torch.no_grad()(lambda: ours(ids).logits.shape), sorted(built_in_names())[0], ranks=1)
    assert [op.op for op in result.op_log].count("select_keys") == len(indexers(ours))


def test_packed_documents_train_the_indexer_on_what_fp8_chose():
    ours, ids = in_fp8("deepseek_v32", indexer_loss=1.0), batch((0,), length=2 * LENGTH)[0]
    packed = ours(ids, position_ids=torch.arange(LENGTH).repeat(1, 2), labels=ids)
    packed.loss.backward()
    assert all(each.wk.weight.grad.any() and each.wq_b.weight.grad.any() for each in indexers(ours))
    with torch.no_grad():
        assert_close(packed.logits.view(2, LENGTH, -1), ours(ids.view(2, LENGTH)).logits)


@pytest.mark.parametrize("kind", POOLING)
def test_the_other_families_refuse_it_and_stay_as_they_were(kind):
    model = build(kind)
    with pytest.raises(ValueError, match="choose pools or blocks: leave fp8_index out"):
        patch(model, fp8_index=True)
    assert not any(map(family_of, model.modules()))


def test_so_does_a_model_without_an_indexer_and_a_setting_that_is_no_flag():
    with pytest.raises(ValueError, match="Linear has none"):
        patch(torch.nn.Linear(1, 1), fp8_index=True)
    with pytest.raises(TypeError, match="fp8_index must be True or False"):
        patch(torch.nn.Linear(1, 1), fp8_index=1)
