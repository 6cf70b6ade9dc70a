"""Sliding windows, with no mask over all pairs of tokens."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.ring.api import ring_attention


class Places(NamedTuple):
    """Where the queries stand among the rows that a sliding layer of the KV cache returns."""

    rows: Tensor
    """`[batch, t]`: each query's own."""
    origins: Tensor
    """`[batch, t]`: where its sequence or document starts. Negative if that has left the window."""

    def window(self, size: int) -> Tensor:
        """`[batch, t, size]`: the rows up to each query's own, and -1 for those that it may not see."""
        rows = self.rows[:, :, None] + torch.arange(1 - size, 1, dtype=torch.int32, device=self.rows.device)
        return rows.masked_fill(rows < self.origins.clamp(min=0)[:, :, None], -1)


def places_of(hidden: Tensor, layout: Layout, cache: Any, index: int) -> Places:
    """Those of the tokens `hidden [batch, t, ...]`, before they are added to layer `index` of the KV cache."""
    batch, tokens = hidden.shape[:2]
    if isinstance(layout, Documents):
        rows, origins = layout.rows, layout.own_origins()
    else:
        seen, dropped = (
            (0, 0) if cache is None else (cache.get_seq_length(index), cache.get_mask_sizes(tokens, index)[1])
        )
        rows = torch.arange(tokens, device=hidden.device) + (seen - dropped)
        origins = (rows.new_zeros(1) if layout.start is None else layout.start)[:, None] - dropped
    return Places(rows.int().expand(batch, tokens), origins.int().expand(batch, tokens))


def slide_cache(cache: Any, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Add `[batch, t, heads, dim]` to a sliding layer, and return the rows that `places_of` counts, in that order."""
    length = cache.get_mask_sizes(k.shape[1], index)[0]
    keys, values = cache.update(k.transpose(1, 2), v.transpose(1, 2), index)
    # With a window of one token, a dynamic layer returns every token that it has seen.
    return keys.transpose(1, 2)[:, -length:], values.transpose(1, 2)[:, -length:]


def sliding_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, layout: Layout, places: Places) -> Tensor:
    """With a layer's window and scale, on this rank or across `cp`."""
    if isinstance(layout, Documents) and layout.plan is not None:
        return ring_attention(q, k, v, layout.plan, causal=True, window=module.sliding_window, scale=module.scaling)
    if (group := q.shape[2] // k.shape[2]) > 1:  # With a mask, torch's fused kernels take no grouped heads.
        k, v = (each[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for each in (k, v))
    return windowed_attention(q, k, v, places, module.sliding_window, module.scaling)


def windowed_attention(q: Tensor, keys: Tensor, values: Tensor, places: Places, size: int, scale: float) -> Tensor:
    """Dense attention of consecutive queries, in blocks that each take the keys within their reach.

    The tensors and the result are `[batch, tokens, heads, dim]`. Left padding sees only itself.
    """
    batch, queries = q.shape[:2]
    block = min(queries, size)
    blocks = (queries + block - 1) // block
    # The last query fills the last block up.
    which = torch.arange(blocks * block, device=q.device).clamp(max=queries - 1).view(blocks, block)
    own, origins = places.rows[0][which], places.origins[:, which].clamp(min=0)
    rows = own[:, :1] + torch.arange(1 - size, block, device=q.device)
    earliest = origins.maximum(own + 1 - size).minimum(own)
    mask = (rows[:, None] >= earliest[..., None]) & (rows[:, None] <= own[..., None])
    rows = rows.clamp(0, keys.shape[1] - 1)
    q, keys, values = _blocks(q, which), _blocks(keys, rows), _blocks(values, rows)
    out = F.scaled_dot_product_attention(q, keys, values, mask.flatten(0, 1)[:, None], scale=scale)
    return out.transpose(1, 2).reshape(batch, blocks * block, out.shape[1], out.shape[3])[:, :queries]


def _blocks(x: Tensor, rows: Tensor) -> Tensor:
    """`[batch * blocks, heads, n, dim]`, for `rows [blocks, n]`."""
    return x.index_select(1, rows.flatten()).view(-1, rows.shape[1], *x.shape[2:]).transpose(1, 2)
