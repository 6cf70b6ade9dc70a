"""Small random models with sparse attention, stock and patched, and a fair way to compare them."""

import copy
import re
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
import transformers
from packaging.version import Version
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, masking_utils

from sparsemesh.hf import patch
from sparsemesh.hf.sparse.families import SINCE
from sparsemesh.hf.sparse.releases import SPARSE

TOP_K, LATENT, LENGTH = 8, 12, 37
# A score is exactly 0 where every head's relu is. With 32 heads such ties do not happen.
COMMON = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 16,
    "num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 20, "kv_lora_rank": LATENT,
    "qk_nope_head_dim": 10, "v_head_dim": 6, "index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 14,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
YARN = {
    "rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16,
}  # fmt: skip
SKIPS_PADDING = hasattr(masking_utils, "create_compression_mask")
"""Whether stock scores single tokens from each sequence's first, as it does pools."""
SLIDING, SELECTING, COARSE = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_HY = {
    "num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "qk_rope_head_dim": 8, "hc_mult": 2,
    "indexer_types": ["full", "shared", "full"],
}  # fmt: skip
_SETTINGS = {
    "deepseek_v32": {
        "num_hidden_layers": 2, "first_k_dense_replace": 1, "qk_rope_head_dim": 8, "attention_bias": True,
        "rope_parameters": YARN, "max_position_embeddings": 64,
    },
    "glm_moe_dsa": {
        "num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "qk_rope_head_dim": 8,
        "indexer_types": ["full", "shared", "full"],
    },
    "glm5_next": {
        "num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "index_kpool": 4,
        "layer_types": ["linear_attention", SPARSE, SPARSE], "indexer_types": ["full", "full", "shared"],
        "linear_head_dim": 4, "linear_num_heads": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2,
        "swiglu_limit": 0.5,  # Low enough to be reached.
    },
    "axk2": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"], "qk_rope_head_dim": 8},
    "hy_v4": _HY,
    "hy_v4_vl": _HY | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}},
    # Layer 1 takes the latents of layer 0 and selects for itself, and layer 4 takes all from layer 3.
    "mistral_large4": {
        "num_hidden_layers": 5, "mlp_layer_types": ["dense"] * 4 + ["sparse"], "qk_rope_head_dim": 8,
        "no_rope_layers": [1, 1, 0, 1, 1], "kv_source_layers": [0, 0, 2, 3, 3],
        "indexer_types": [*["full"] * 4, "shared"],
    },
    "dots3_note": {
        "num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "qk_rope_head_dim": 8, "head_dim": 18,
        "layer_types": [SLIDING, SPARSE, SLIDING], "sliding_window": 6, "shared_experts_intermediate_size": 8,
        "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 12, "swa_kv_lora_rank": 16,
        "swa_head_dim": 12, "swa_qk_nope_head_dim": 8, "swa_v_head_dim": 4,
    },
    "deepseek_v4": {
        "num_hidden_layers": 3, "mlp_layer_types": ["moe"] * 3, "layer_types": [SLIDING, SELECTING, COARSE],
        "compress_rates": {SELECTING: 4, COARSE: 6}, "sliding_window": 5, "index_topk": 3, "num_attention_heads": 4,
        "num_key_value_heads": 1, "head_dim": 16, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 6, "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
}  # fmt: skip
MODELS = [
    kind for kind in _SETTINGS
    if kind in CONFIG_MAPPING and Version(transformers.__version__) >= Version(SINCE[kind])
]  # fmt: skip
"""The families that `patch` takes under this release of transformers."""
_GROUPED = {
    "vocab_size": 96, "hidden_size": 32, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16,
    "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "num_experts_per_tok": 2,
}  # fmt: skip
_QWEN = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", SPARSE], "hc_count": 2, "hc_lowrank": 4,
    "linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 3,
    "indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 12, "indexer_budget": TOP_K,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}  # fmt: skip
_SMALL_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 8}
N_GRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "eos_token_id": 95}
_GROUPED_SETTINGS = {
    "qwen4": _QWEN | {"intermediate_size": 24},
    "qwen4_moe": _QWEN | _SMALL_EXPERTS,
    "qwen4_exp": _QWEN | _SMALL_EXPERTS | N_GRAMS | {"indexer_budget": 9, "indexer_compress_ratio": 3},
    "minimax_m3_vl": {
        "num_hidden_layers": 2, "layer_types": ["full_attention", SPARSE], "mlp_layer_types": ["dense", "sparse"],
        "intermediate_size": 16, "dense_intermediate_size": 16, "shared_intermediate_size": 8, "num_local_experts": 4,
        "rotary_dim": 8, "index_n_heads": 2, "index_head_dim": 16, "index_block_size": 4, "index_topk_blocks": 3,
    },
    # Layer 2 has keys of its own and the shortlist of layer 1. Layer 3 has those keys and a shortlist of its own.
    "kolibri1_1": _SMALL_EXPERTS | {
        "num_hidden_layers": 4, "layer_types": [SLIDING, *[SPARSE] * 3], "index_layers": [1, 3], "sliding_window": 6,
        "kv_source_layers": [0, 1, 2, 2], "mlp_only_layers": [0, 1, 2], "mlp_only_intermediate_size": 16,
        "index_topk": 5, "index_pool_size": 12, "index_compression": 4, "index_num_heads": 2,
        "index_num_sink_tokens": 1, "index_num_local_tokens": 2,
    },
}  # fmt: skip
GROUPED_MODELS = [kind for kind in _GROUPED_SETTINGS if Version(transformers.__version__) >= Version(SINCE[kind])]
"""The same for the families with grouped-query heads."""
_VISION = {
    "glm5_next": {
        "depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32,
        "projection_intermediate_size": 8, "patch_size": 2,
    },
    "hy_v4_vl": {
        "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8,
        "out_hidden_size": 32, "patch_size": 2, "max_image_size": 16,
    },
    "mistral_large4": {
        "model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "head_dim": 8,
        "intermediate_size": 8, "patch_size": 2, "image_size": 16,
    },
}  # fmt: skip


LATENT_MODELS = [kind for kind in MODELS if kind != "deepseek_v4"]
"""Those whose KV cache we lay out ourselves."""


def needs(kind):
    """The family as a parameter, which is skipped under a release in which `patch` does not take it."""
    is_absent = kind not in (*MODELS, *GROUPED_MODELS)
    return pytest.param(kind, marks=pytest.mark.skipif(is_absent, reason="needs a newer transformers"))


def build(kind, **overrides):
    torch.manual_seed(0)
    is_grouped = kind in _GROUPED_SETTINGS
    settings = copy.deepcopy(
        (_GROUPED | _GROUPED_SETTINGS[kind] if is_grouped else COMMON | _SETTINGS[kind]) | overrides
    )
    if is_grouped:
        text = kind if kind == "kolibri1_1" else f"{kind}_text"
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(text, **settings))
    elif kind in _VISION:
        config = AutoConfig.for_model(kind, text_config=settings, vision_config=dict(_VISION[kind]))
        model = AutoModelForImageTextToText.from_config(config)
    elif kind == "dots3_note":
        model = transformers.Dots3NoteForCausalLM(transformers.Dots3NoteTextConfig(**settings))
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        if re.search(
            "kpool|bias$|sinks|softmax_scaling|hc.base|fn$", name
        ):  # They start as constants, which would hide their misuse.
            torch.nn.init.normal_(parameter, std=0.5)
        elif is_grouped and re.search("norm|conv1d", name):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def pair(kind, **overrides):
    """A stock model and its patched twin."""
    stock = build(kind, **overrides)
    return stock, patch(copy.deepcopy(stock))


shared_pair = cache(pair)
"""For the tests that leave the models as they are."""


def batch(left=(0, 0), right=None, length=LENGTH):
    """Tokens and their mask, with this much padding in each row."""
    ids = torch.randint(2, 96, (len(left), length), generator=torch.Generator().manual_seed(1))
    ids[:, 0] = 1  # Were the first two alike, their keys would tie in a layer with no rotary part.
    columns, right = torch.arange(length), torch.tensor(right or [0])
    mask = (columns >= torch.tensor(left)[:, None]) & (columns < length - right[:, None])
    return ids * mask, mask.long()


def assert_close(ours, theirs, name=None):
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() + 1e-7, name


def outputs(model, ids, mask, **arguments):
    """The real tokens' logits, and the gradients of a random mix of them."""
    model.zero_grad()
    logits = model(input_ids=ids, attention_mask=None if mask.all() else mask, use_cache=False, **arguments).logits
    return with_gradients(model, logits[mask.bool()])


def with_gradients(model, logits):
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits))
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    gradients = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()}
    # These are a few sums that nearly cancel, so their rounding is on the scale of the sums beside them.
    for name in [name for name in gradients if name.endswith(("_hc.scale", "hc_scale"))]:
        gradients[name] = torch.cat((gradients[name], gradients.pop(name.replace("scale", "base"))))
    return {"logits": logits.detach()} | gradients


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert any(re.search(r"attn\.k(v_|v_b_|_)proj", name) for name in found)
    for name in expected:
        assert_close(found[name], expected[name], name)


def indexers(model):
    return [module for name, module in model.named_modules() if name.endswith(".indexer")]


class _Planes(TorchFunctionMode):
    """Keeps the scores from which a stock indexer chooses."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.topk:
            self.scores = args[0]
        elif function is torch.Tensor.amax:
            self.in_blocks = args[0]
        return function(*args, **kwargs or {})


@contextmanager
def _replacing(stock, forward):
    for indexer in indexers(stock):
        indexer.forward = partial(forward, indexer)
    try:
        yield
    finally:
        for indexer in indexers(stock):
            del indexer.forward


def _choose(indexer, *args, **kwargs):
    with _Planes() as planes:
        chosen = type(indexer).forward(indexer, *args, **kwargs)
    return chosen, planes.scores


@contextmanager
def closest_call(stock):
    """Yields, for each call of an indexer, the least lead of a chosen score over one that is visible and left out."""
    gaps = []

    def forward(indexer, *args, **kwargs):
        chosen, scores = _choose(indexer, *args, **kwargs)
        k = indexer.index_topk // getattr(indexer, "index_kpool", 1)
        last, next_best = scores.topk(k + 1).values[..., -2:].unbind(-1)
        gaps.append((last - next_best)[next_best > -1e30].min())
        return chosen

    with _replacing(stock, forward):
        yield gaps


@contextmanager
def same_choices(stock, ours, mask):
    """Run `ours` and then `stock` in this. Stock checks our choices against its own scores, and then uses them.

    So the two may differ only in how they break a tie, and all that follows can be compared tightly. It yields, for
    each indexer, the number of queries at which they did.
    """
    choices, ties = [], []

    def check_and_adopt(indexer, *args, **kwargs):
        theirs, plane = _choose(indexer, *args, **kwargs)
        chosen, pool = choices.pop(0), getattr(indexer, "index_kpool", 1)
        ties.append(0)
        for row, query in mask.nonzero().tolist():
            start, scores = int(mask[row].argmax()), plane[row, query]
            mine = [token for token in chosen[row, query].tolist() if token != -1]
            rate = getattr(indexer, "compress_rate", None)  # Such an indexer chooses compressed rows, and no tokens.
            seen = range(start, query + 1) if rate is None else range((query + 1 - start) // rate)
            wanted = [token for token in theirs[row, query].tolist() if token in seen]
            assert len(mine) == len(set(mine)) == len(wanted)
            assert all(token in seen for token in mine)
            if set(mine) != set(wanted):
                ties[-1] += 1
                origin = seen.start if hasattr(indexer, "index_kpool") or SKIPS_PADDING else 0
                gained, lost = (
                    scores[[(token - origin) // pool for token in set(one) - set(other)]].sort().values
                    for one, other in ((mine, wanted), (wanted, mine))
                )
                torch.testing.assert_close(gained, lost, rtol=0, atol=1e-5)
        if hasattr(indexer, "index_kpool") or hasattr(indexer, "compress_rate"):
            return chosen.to(theirs.dtype)
        return torch.where(chosen < 0, chosen[..., :1].clamp(min=0), chosen)  # Stock takes a repeat, but no -1.

    hooks = [each.register_forward_hook(lambda _, __, out: choices.append(out)) for each in indexers(ours)]
    try:
        with _replacing(stock, check_and_adopt):
            yield ties
    finally:
        for hook in hooks:
            hook.remove()
    assert len(ties) == len(hooks)


class Squares(TorchDispatchMode):
    """Collects the shapes with two sides that grow with the length. Our ops, which work in chunks, are opaque to it."""

    def __init__(self, least):
        super().__init__()
        self.least, self.shapes = least, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        shapes = (each.shape for each in tree_leaves(out) if isinstance(each, torch.Tensor))
        self.shapes += [shape for shape in shapes if sum(side >= self.least for side in shape) > 1]
        return out


class Reads(TorchFunctionMode):
    """Counts the values that the host asks for, outside our ops."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "__bool__", "__int__", "__index__", "nonzero")
        return function(*args, **kwargs or {})
