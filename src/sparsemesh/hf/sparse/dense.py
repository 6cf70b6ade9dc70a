"""Causal attention to all earlier tokens, with no mask over all pairs of them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.grouped_attention import heads_of, hold
from sparsemesh.hf.sparse.indexer import take
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.recurrent import by_document
from sparsemesh.ring.api import ring_attention

_MASKED_AT_ONCE = 64
"""Queries. Only those that follow cached tokens need a mask."""


def dense_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, layout: Layout, cache: Any) -> Tensor:
    """`[batch, t, heads * dim]`, from the new tokens' `[batch, t, heads or kv_heads, dim]` in one dtype."""
    causal, new = partial(_causal, module), [each.flatten(2) for each in (q, k, v)]
    if isinstance(layout, Documents):
        if layout.plan is not None:
            return ring_attention(q, k, v, layout.plan, causal=True, scale=module.scaling).flatten(2)
        packed: Tensor = by_document(causal, new[0], layout, *new[1:])
        return packed
    held = hold(module, k, v, layout, cache)
    if isinstance(held.seen, Tensor) or held.seen:
        parts = zip(*(each.split(_MASKED_AT_ONCE, 1) for each in (q, *held.places)), strict=True)
        return torch.cat([_masked(held.k, held.v, module.scaling, *part) for part in parts], 1)
    if layout.start is None:
        return causal(*new)
    rows, starts = held.places  # Left padding is turned round to the right, where no real token sees it.
    return take(causal(*(take(each, (rows + starts) % q.shape[1]) for each in new)), (rows - starts) % q.shape[1])


def _causal(module: Any, *flat: Tensor) -> Tensor:
    q, k, v = (heads_of(module, each).transpose(1, 2) for each in flat)
    if q.element_size() > 2:  # torch's fused kernels take grouped heads only in 16 bits.
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    is_grouped = k.shape[1] < q.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=module.scaling, enable_gqa=is_grouped)
    return out.transpose(1, 2).flatten(2)


def _masked(k: Tensor, v: Tensor, scale: float, q: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """A group's heads count as queries. Left padding sees only itself."""
    places, (batch, queries, heads, dim), kv_heads = torch.arange(k.shape[1], device=q.device), q.shape, k.shape[2]
    mask = (places >= starts.minimum(rows)[..., None]) & (places <= rows[..., None])
    q, mask = q.transpose(1, 2).reshape(batch, kv_heads, -1, dim), mask.repeat(1, heads // kv_heads, 1)[:, None]
    out = F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), mask, scale=scale)
    return out.reshape(batch, heads, queries, dim).transpose(1, 2).flatten(2)
