"""What a patched layer keeps in transformers' own cache layers.

Everything lies in their three tensors, a row for each token, so their reordering, cropping and resetting still apply:

- `keys [batch, 1, tokens, latent + rope]`: the latent. In the first layer, that of padding is a mark.
- `index_rows [batch, tokens, dim]`: the indexer's keys, or where it pools them, the keys and their gates.
  With `fp8_index` they are packed keys, in uint8.
- `values [batch, 1, tokens, spare]`: empty, or the pooled keys end to end, each token lending its part of the room.

With grouped-query heads, `keys` and `values` are `[batch, kv_heads, tokens, dim]`, as in stock, and have the mark too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import StaticLayer

from sparsemesh.hf.sparse.fp8_index import is_packed
from sparsemesh.hf.sparse.releases import DYNAMIC_LAYER, STATIC_LAYER, index_rows, set_index_rows, write_index_rows

GROWTH = 256
"""A dynamic cache is copied once in this many tokens."""

_UNPATCHED = "the KV cache was set up for an unpatched model, which lays it out otherwise: start a new one"
_BUFFER = "_sparsemesh_buffer"
_MARK, _MARKED_COLUMNS = -0.8125, 8
"""Exact in every dtype. No real latent begins with so many of one such number."""


def check_cache(cache: Any, keeps_every_token: bool) -> None:
    """Refuse a kind of cache that cannot be written in place, or has no room for the indexer."""
    has_room = any(isinstance(each, (DYNAMIC_LAYER, STATIC_LAYER)) for each in cache.layers)
    slides = len(cache.layers) > 0 and all(getattr(each, "is_sliding", False) for each in cache.layers)
    if cache.offloading or not (has_room if keeps_every_token else slides):
        raise ValueError(
            f"this {type(cache).__name__} is offloaded, quantized, or has no place for the indexer's keys: "
            "use DynamicCache(config=model.config) or StaticCache(model.config, length). In the place of prefix "
            "tuning, use LoRA or prompt tuning, and in that of assistant_early_exit, an assistant_model"
        )


def layer_of(cache: Any, index: int, width: int, spare: int) -> Any:
    """The KV cache's layer, if it can hold latents of this width, and `spare` columns of `values`."""
    layer = cache.layers[index]
    is_laid_out = layer.is_initialized and layer.keys.dim() == 4
    if is_laid_out and (layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3]) != (1, width, spare):
        raise ValueError(_UNPATCHED)
    return layer


def check_index_rows(cache: Any, index: int, width: int) -> None:
    """Refuse a layer that holds tokens, but no rows of this width for the indexer."""
    if cache is None:
        return
    rows = index_rows(layer := cache.layers[index])
    # A static layer may have been allocated ahead, and compiled code cannot read its count.
    is_filled = rows is None and not torch.compiler.is_compiling() and layer.get_seq_length() > 0
    if is_filled or (rows is not None and rows.shape[2] != width):
        raise ValueError(_UNPATCHED)


def check_index_format(layer: Any, in_fp8: bool) -> None:
    """Refuse a layer whose rows for the indexer were made under the other setting."""
    rows = index_rows(layer)
    if rows is not None and rows.dim() == 3 and is_packed(rows) != in_fp8:
        raise ValueError(f"the KV cache was set up with fp8_index={not in_fp8}, unlike the model: start a new one")


def _first_layer(cache: Any) -> Any:
    return next(each for each in cache.layers if isinstance(each, (DYNAMIC_LAYER, STATIC_LAYER)))


def mark_padding(cache: Any, layer: Any, latent: Tensor, real: Tensor | None) -> Tensor:
    """Nothing attends to padding. So its rows can tell later calls where it was, in whatever order beams leave them."""
    if real is None or layer is not _first_layer(cache):
        return latent
    return latent.masked_fill(~real[:, :, None], _MARK)


def cached_padding(cache: Any) -> Tensor:
    """`[batch, rows of the KV cache]`: which were written as padding."""
    is_marked: Tensor = (_first_layer(cache).keys[:, 0, :, :_MARKED_COLUMNS] == _MARK).all(2)
    return is_marked


def add_latent(layer: Any, latent: Tensor, spare: int) -> Tensor:
    """Add `latent [batch, t, width]` and `spare` columns of `values`, and return all the latents."""
    return add_keys_and_values(layer, latent[:, :, None], latent.new_zeros(*latent.shape[:2], 1, spare))[0][:, :, 0]


def add_keys_and_values(layer: Any, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Add `[batch, t, heads, dim]` to any layer that keeps every token, and return all in that order."""
    keys, values = k.transpose(1, 2), v.transpose(1, 2)
    if isinstance(layer, StaticLayer):
        layer.update(keys, values)
    else:
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = _extended(layer.keys, keys), _extended(layer.values, values)
    return layer.keys.transpose(1, 2), layer.values.transpose(1, 2)


def add_index_rows(layer: Any, rows: Tensor, seen: int | Tensor) -> Tensor:
    """Add `rows [batch, t, width]` to the `seen` that the indexer has, and return them all."""
    if isinstance(layer, STATIC_LAYER):
        return write_index_rows(layer, rows, seen)
    extended = _extended(index_rows(layer), rows)
    set_index_rows(layer, extended)
    return extended


def pooled_keys(layer: Any, pool: int, dim: int) -> Tensor:
    """A view `[batch, tokens // pool, dim]` to write through."""
    values: Tensor = layer.values
    batch, _, tokens, spare = values.shape
    pools = tokens // pool
    return values.view(batch, tokens * spare)[:, : pools * dim].view(batch, pools, dim)


def _extended(held: Tensor | None, rows: Tensor) -> Tensor:
    """`held` followed by `rows`, as the front of a longer buffer, so that most steps copy only their own rows."""
    if held is None or held.dim() == 1:  # transformers' stand-ins for no rows.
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
