"""What a patched layer keeps in transformers' own cache layers.

Everything lies in their three tensors, a row for each token, so their reordering, cropping and resetting still apply:

- `keys [batch, 1, tokens, latent + rope]`: the latent.
- `indexer_keys [batch, tokens, dim]`: the indexer's keys, or where it pools them, the keys and their gates.
- `values [batch, 1, tokens, spare]`: empty, or the pooled keys end to end, each token lending its share of the room.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicIndexedLayer, StaticIndexedLayer

GROWTH = 256
"""A dynamic cache is copied once in this many tokens."""

_BUFFER = "_sparsemesh_buffer"


def check_cache(cache: Any) -> None:
    """Refuse a kind of cache that cannot be written in place, or has no room for the indexer."""
    if cache.offloading or not any(
        isinstance(each, (DynamicIndexedLayer, StaticIndexedLayer)) for each in cache.layers
    ):
        raise ValueError(
            f"this {type(cache).__name__} is offloaded, quantized, or has no place for the indexer's keys: "
            "use DynamicCache(config=model.config) or StaticCache(model.config, length)"
        )


def layer_of(cache: Any, index: int, width: int) -> Any:
    """The cache's layer, if it can hold latents of this width."""
    layer = cache.layers[index]
    held = layer.keys
    if layer.is_initialized and held.dim() == 4 and (held.shape[1], held.shape[3]) != (1, width):
        raise ValueError("the cache was set up for expanded keys, and a patched model keeps latents: start a new one")
    return layer


def add_latent(layer: Any, latent: Tensor, spare: int) -> Tensor:
    """Add `latent [batch, t, width]` and `spare` columns of `values`, and return all the latents."""
    keys, values = latent[:, None], latent.new_zeros(latent.shape[0], 1, latent.shape[1], spare)
    if isinstance(layer, StaticIndexedLayer):
        return layer.update(keys, values)[0][:, 0]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = _extended(layer.keys, keys), _extended(layer.values, values)
    latents: Tensor = layer.keys[:, 0]
    return latents


def add_index_rows(layer: Any, rows: Tensor) -> Tensor:
    """Add `rows [batch, t, width]` to the indexer's, and return them all."""
    if isinstance(layer, StaticIndexedLayer):
        return layer.update_indexer(rows)
    if not layer.is_indexer_initialized:
        layer.lazy_initialization_indexer(rows)
    layer.indexer_keys = extended = _extended(layer.indexer_keys, rows)
    return extended


def pooled_keys(layer: Any, pool: int, dim: int) -> Tensor:
    """A view `[batch, tokens // pool, dim]` to write through."""
    values: Tensor = layer.values
    batch, _, tokens, spare = values.shape
    pools = tokens // pool
    return values.view(batch, tokens * spare)[:, : pools * dim].view(batch, pools, dim)


def _extended(held: Tensor, rows: Tensor) -> Tensor:
    """`held` followed by `rows`, as the front of a longer buffer, so that most steps copy only their own rows."""
    if held.dim() == 1:  # transformers' stand-in for no rows.
        held = rows[..., :0, :]
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.cat((held, rows), -2)
    old, new = held.shape[-2], held.shape[-2] + rows.shape[-2]
    # The buffer hangs on the view, so cropping or reordering drops it. Popped, it serves only one of two forks.
    buffer: Tensor | None = vars(held).pop(_BUFFER, None)
    if buffer is None or buffer.shape[-2] < new or buffer.is_inference() != torch.is_inference_mode_enabled():
        buffer = F.pad(held, (0, 0, 0, (new // GROWTH + 1) * GROWTH - old))
    buffer[..., old:new, :] = rows
    view = buffer[..., :new, :]
    setattr(view, _BUFFER, buffer)
    return view
