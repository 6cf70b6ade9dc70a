"""What the layers with grouped-query heads share: their KV cache, and where their queries stand."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.hf.sparse.cache import add_keys_and_values, mark_padding
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.releases import SPARSE
from sparsemesh.hf.sparse.windows import Places


class Held(NamedTuple):
    """All that a layer can attend to."""

    k: Tensor
    """`[batch, tokens, kv_heads, dim]`, as is v."""
    v: Tensor
    places: Places
    """Those of the queries."""
    layer: Any = None
    """Its layer of the KV cache."""
    seen: int | Tensor = 0
    """The tokens that the layer held before this call."""


def has_indexed_layers(config: Any) -> bool:
    """Without any, a model of these families has nothing sparse."""
    return SPARSE in config.layer_types


def heads_of(module: Any, projected: Tensor) -> Tensor:
    """`[batch, t, heads, head_dim]`."""
    heads: Tensor = projected.unflatten(2, (-1, module.head_dim))
    return heads


def hold(module: Any, k: Tensor, v: Tensor, layout: Layout, cache: Any) -> Held:
    """The new keys and values, after those of the KV cache or among those of the other ranks. Both get v's dtype."""
    batch, tokens = k.shape[:2]
    k = k.to(v.dtype)  # Autocast leaves a norm in float32.
    if isinstance(layout, Documents):
        places = Places(layout.rows.expand(batch, tokens), layout.own_origins())
        return Held(layout.gathered(k), layout.gathered(v), places)
    layer, seen = None, 0
    if cache is not None:
        layer = cache.layers[module.layer_idx]
        seen = layer.get_seq_length() + 0  # A static layer returns its own counter, which it is about to advance.
        k, v = add_keys_and_values(layer, mark_padding(cache, layer, k.flatten(2), layout.real).view_as(k), v)
        layout.record(cache)
    rows = torch.arange(tokens, device=k.device) + seen
    starts = rows.new_zeros(1) if layout.start is None else layout.start
    return Held(k, v, Places(rows.expand(batch, tokens), starts[:, None].expand(batch, tokens)), layer, seen)
