"""A patched model's logits and gradients, against stock transformers."""

import copy

import pytest
import torch
from sparse_models import MODELS, SLIDING, Squares, assert_same, batch, needs, outputs, pair, same_choices, shared_pair
from torch.utils.checkpoint import checkpoint

from sparsemesh.hf.experts import forward
from sparsemesh.hf.sparse import attention
from sparsemesh.hf.sparse.releases import DYNAMIC_LAYER, index_rows
from sparsemesh.tools.sparse.bench_layer import layer_works

pytestmark = pytest.mark.usefixtures("plain_cpu")
every_model = pytest.mark.parametrize("kind", MODELS)
REAL_WIDTHS = {
    "axk2": {"kv_lora_rank": 128, "qk_rope_head_dim": 32},
    "deepseek_v4": {"head_dim": 512, "sliding_window": 128},
    "dots3_note": {"head_dim": 74, "swa_head_dim": 256, "swa_qk_nope_head_dim": 192, "swa_v_head_dim": 128},
    "hy_v4_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [16, 8, 8]}},
}
PADDED = {"left": (0, 3, 0, 6, 35), "right": (0, 0, 7, 9, 0)}


def compare(stock, ours, ids, mask):
    with same_choices(stock, ours, mask) as ties:
        assert_same(outputs(ours, ids, mask), outputs(stock, ids, mask))
    return sum(ties)


@every_model
@pytest.mark.parametrize("padding", [{}, PADDED, {"right": (0, 5)}], ids=["unpadded", "both sides", "right"])
def test_logits_and_gradients_match(kind, padding):
    assert compare(*shared_pair(kind), *batch(**padding)) == 0


@every_model
def test_only_ties_are_broken_differently(kind):
    assert compare(*pair(kind, index_n_heads=1), *batch(**PADDED)) > 0


@pytest.mark.parametrize(("pool", "tail"), [(4, False), (1, True), (3, True)])
def test_other_pools(pool, tail):
    models = pair("glm5_next", index_kpool=pool, index_topk=12, index_kpool_always_select_tail=tail)
    compare(*models, *batch(**PADDED))


@every_model
def test_fewer_tokens_than_a_pool_or_top_k(kind):
    compare(*shared_pair(kind), *batch(left=(0, 1), length=3))


@pytest.mark.parametrize("kind", ["hy_v4", needs("deepseek_v4")])
def test_queries_in_chunks(kind, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 20)
    compare(*shared_pair(kind), *batch(left=(0, 3)))


@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
def test_long_lists_of_all_compressed_rows_are_not_kept_for_backward(kind, monkeypatch):
    (stock, ours), (ids, mask) = shared_pair(kind), batch(left=(0, 3))

    def widths_kept():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            ours(ids, attention_mask=mask, use_cache=False)
        return {each.shape[2] for each in kept if each.dtype == torch.int32 and each.dim() == 3}

    assert widths_kept() == {5, 5 + 3, 5 + 7}  # The window, with the top-k, and with a row for every 6 tokens.
    monkeypatch.setattr("sparsemesh.hf.sparse.families.deepseek_v4.LONGEST_KEPT", 6)
    assert widths_kept() == {5, 5 + 3}
    compare(stock, ours, ids, mask)


@pytest.mark.parametrize("kind", [needs("deepseek_v4")])
def test_only_sliding_layers(kind):
    stock, ours = pair(kind, layer_types=[SLIDING] * 3)
    compare(stock, ours, *batch(left=(0, 3)))
    ids, mask = batch(left=(0, 3))
    assert torch.equal(*(model.generate(ids, attention_mask=mask, max_new_tokens=3) for model in (ours, stock)))


@pytest.mark.parametrize("kind", [needs("mistral_large4")])
def test_a_prompt_with_an_image(kind):
    ids, mask = batch(left=(0,))
    image = {"pixel_values": torch.randn(1, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])}
    stock, ours = pair(kind)
    ids[ids == stock.config.image_token_id] += 1
    ids[0, 4:8] = stock.config.image_token_id
    with same_choices(stock, ours, mask):
        assert_same(outputs(ours, ids, mask, **image), outputs(stock, ids, mask, **image))


@pytest.mark.parametrize(("kind", "settings", "expected"), [
    ("deepseek_v32", {}, ("swiglu", None)),
    ("glm_moe_dsa", {"hidden_act": "gelu"}, ("geglu", None)),
    ("glm5_next", {}, ("swiglu", 0.5)),
])  # fmt: skip
def test_the_experts_are_fused_with_the_models_own_activation(kind, settings, expected, monkeypatch):
    used, fused_moe = [], forward.fused_moe
    monkeypatch.setattr(forward, "fused_moe", lambda *a, **k: used.append(k["activation"]) or fused_moe(*a, **k))
    compare(*shared_pair(kind, **settings), *batch())
    assert [(each.kind, each.limit) for each in used] == [expected]


@every_model
@pytest.mark.newest_only
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(kind, reentrant):
    ours, inputs = shared_pair(kind)[1], batch(left=(0, 3))
    checkpointed = copy.deepcopy(ours).train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if reentrant and kind == "mistral_large4":
        with pytest.raises(ValueError, match=r"share their latents, .* use_reentrant=False"):
            checkpointed(inputs[0])
        for layer in checkpointed.get_decoder().layers:  # As another library's, whose settings cannot be read.
            layer._gradient_checkpointing_func = lambda *call: checkpoint(*call, use_reentrant=True)
        with pytest.raises(ValueError, match=r"share their latents, .* use_reentrant=False"):
            outputs(checkpointed, *inputs)
    else:
        assert_same(outputs(checkpointed, *inputs), outputs(ours, *inputs))


@every_model
def test_autocast_is_as_accurate_as_stocks_and_caches_its_dtype(kind):
    # Every token and expert is chosen, or a rounded score that flips a choice would drown the error.
    (stock, ours), inputs = pair(kind, index_topk=40, num_experts_per_tok=4), batch(left=(0, 3))
    exact = outputs(stock, *inputs)
    with torch.autocast("cpu", torch.bfloat16):
        found, plain = outputs(ours, *inputs), outputs(stock, *inputs)
        layers = ours(inputs[0], attention_mask=inputs[1]).past_key_values.layers
    for name in (name for name in exact if name == "logits" or "kv_b_proj" in name or "attn.kv_proj" in name):
        assert (found[name] - exact[name]).norm() <= 2 * (plain[name] - exact[name]).norm(), name
    held = [getattr(layer, "keys", None) for layer in layers]
    held += [index_rows(layer) for layer in layers if isinstance(layer, DYNAMIC_LAYER)]
    assert {each.dtype for each in held if each is not None} == {torch.bfloat16}


@pytest.mark.gpu
@every_model
def test_on_a_gpu_past_top_k(kind):
    (stock, ours), (ids, mask) = (model.cuda() for model in pair(kind)), (each.cuda() for each in batch(left=(0, 3)))
    compare(stock, ours, ids, mask)
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False}
    assert torch.equal(ours.generate(ids, **options), stock.generate(ids, **options))


@pytest.mark.gpu
@every_model
def test_on_a_gpu_at_the_real_widths_it_is_as_accurate_as_stock(kind):
    widths = {"kv_lora_rank": 512, "index_head_dim": 128} | ({} if kind == "glm5_next" else {"qk_rope_head_dim": 64})
    widths |= REAL_WIDTHS.get(kind, {})
    models = pair(kind, index_topk=152, num_experts_per_tok=4, initializer_range=0.05, **widths)
    (stock, ours), inputs = (model.cuda() for model in models), [each.cuda() for each in batch((0, 3), length=150)]
    exact = outputs(stock, *inputs)
    with torch.autocast("cuda", torch.bfloat16):
        found, plain = outputs(ours, *inputs), outputs(stock, *inputs)
    for name in (name for name in exact if name == "logits" or "kv_" in name or "q_b_proj" in name):
        assert (found[name] - exact[name]).norm() <= 2 * (plain[name] - exact[name]).norm(), name


@every_model
def test_no_tensor_is_quadratic(kind):
    ids, mask = batch(left=(3,), length=500)
    models = pair(kind, index_n_heads=2)
    for model, is_quadratic in zip(models, (True, False), strict=True):
        with Squares(120) as training:
            outputs(model, ids, mask)
        with Squares(120) as generating:
            model.generate(ids, attention_mask=mask, max_new_tokens=1, cache_implementation="static")
        assert bool(training.shapes) == bool(generating.shapes) == is_quadratic


@pytest.mark.parametrize("backward", [False, True])
def test_the_benchmarks_layers_agree_and_only_stock_makes_a_mask(backward):
    with Squares(600) as ours:
        works = layer_works(600, torch.device("cpu"), backward=backward, tiny=True)
        found = works["sparsemesh"]().float()
    with Squares(600) as stock:
        expected = works["stock"]().float()
    assert stock.shapes
    assert not ours.shapes
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    assert (errors < 0.02).float().mean() > 0.97  # In the other rows, rounding to bfloat16 may flip a near tie.
