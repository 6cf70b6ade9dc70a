"""Multi-head latent attention with `kv_b_proj` absorbed: its key half acts on the queries, its value half after."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.sparse.by_head import by_head
from sparsemesh.hf.sparse.cache import add_latent, layer_of, mark_padding
from sparsemesh.hf.sparse.padding import Padding
from sparsemesh.hf.sparse.rotary import Angles, rotate
from sparsemesh.sparse.api import sparse_attention

QUERIES_AT_ONCE = 8192
"""Absorbed queries and outputs are several times wider than plain ones: 36 GB at 128k tokens of DeepSeek-V3.2."""


def attend(
    module: Any, hidden: Tensor, angles: Angles | None, padding: Any, cache: Any, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    """An attention layer's output, and its selection. A layer with no indexer uses the `earlier` selection."""
    padding = Padding() if padding is None else padding
    _check(module, padding)
    rank, indexer = module.kv_lora_rank, module.indexer
    q_latent = module.q_a_layernorm(module.q_a_proj(hidden))
    q = module.q_b_proj(q_latent).unflatten(2, (module.num_heads, module.qk_head_dim))
    compressed = module.kv_a_proj_with_mqa(hidden)
    # Autocast leaves the norm in float32, and a KV cache in float32 would be cast whole at every step.
    latent = module.kv_a_layernorm(compressed[..., :rank]).to(q.dtype)
    q, q_rope = q.split((module.qk_nope_head_dim, module.qk_rope_head_dim), 3)
    if angles is not None:
        q_rope = rotate(q_rope, angles, interleaved=True)
        latent = torch.cat((latent, rotate(compressed[:, :, None, rank:], angles, interleaved=True)[:, :, 0]), 2)

    layer, seen = None, 0
    if cache is not None:
        spare = 0 if indexer is None else indexer.spare
        layer = layer_of(cache, module.layer_idx, latent.shape[2], spare)
        seen = layer.get_seq_length() + 0  # A static layer returns its own counter, which it is about to advance.
        latent = add_latent(layer, mark_padding(cache, layer, latent, padding.real), spare).to(q.dtype)
        padding.record(cache)
    chosen = earlier if indexer is None else indexer(hidden, q_latent, angles, padding, layer, seen)
    if chosen is None:
        raise ValueError(
            f'layer {module.layer_idx} is "shared", but the layer before it selects nothing: fix config.indexer_types'
        )

    size = max(1, QUERIES_AT_ONCE // max(1, hidden.shape[0]))
    if hidden.shape[1] <= size:
        out = _absorbed(module, latent, q, q_rope, chosen)
    else:
        parts = zip(q.split(size, 1), q_rope.split(size, 1), chosen.split(size, 1), strict=True)
        out = torch.cat([_absorbed(module, latent, *part) for part in parts], 1)
    return module.o_proj(out), chosen


def _absorbed(module: Any, latent: Tensor, q: Tensor, q_rope: Tensor, chosen: Tensor) -> Tensor:
    matrices = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
    to_keys, to_values = matrices.split((module.qk_nope_head_dim, module.v_head_dim), 1)
    q = by_head(q, to_keys, q_rope)
    mixed = sparse_attention(q, latent, chosen, value_dim=module.kv_lora_rank, scale=module.scaling)
    return by_head(mixed, to_values.mT).flatten(2)


def _check(module: Any, padding: Any) -> None:
    if not isinstance(padding, Padding):
        raise ValueError("a patched layer cannot apply a mask tensor: call the model itself, not its forward or layers")
    if module.training and module.attention_dropout:
        raise ValueError(
            f"attention_dropout is {module.attention_dropout}, and sparse attention has none: "
            "load the model with attention_dropout=0.0"
        )
    check_absorbable(module.kv_b_proj)  # Adapters are often added after patching.


def check_absorbable(projection: Any) -> None:
    """Only the weight of `kv_b_proj` is used, so refuse a module that would do anything more when called."""
    # accelerate's wrapper only moves tensors, and a weight that it has offloaded is on the meta device.
    is_placed = hasattr(projection, "_hf_hook")
    if type(projection).forward is not nn.Linear.forward:
        cause = f"is a {type(projection).__module__}.{type(projection).__name__}"
    elif (
        projection._forward_hooks or projection._forward_pre_hooks or ("forward" in vars(projection) and not is_placed)
    ):
        cause = "has hooks"
    elif projection.bias is not None:
        cause = "has a bias"
    elif hasattr(projection.weight, "__tensor_flatten__") or (is_placed and projection.weight.is_meta):
        cause = "has a quantized, sharded or offloaded weight"
    else:
        return
    raise ValueError(
        f"kv_b_proj {cause}, but sparse attention reads its weight and never calls it: keep it a plain nn.Linear, "
        "by merging the adapter or leaving kv_b_proj out of what is adapted, quantized or sharded"
    )
