"""The indexers: which cached tokens each query attends to.

Keys are scored in each sequence's own positions, from its first real token. So left padding needs no mask, and pools
begin where they should. The chosen positions are then moved back to the KV cache's rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.hf.sparse.cache import add_index_rows, pooled_keys
from sparsemesh.hf.sparse.padding import Padding
from sparsemesh.hf.sparse.rotary import Angles, rotate
from sparsemesh.sparse.api import pool_keys, select_keys


def choose_tokens(
    indexer: Any, hidden: Tensor, q_latent: Tensor, angles: Angles, padding: Padding, layer: Any, seen: int | Tensor
) -> Tensor:
    """`[batch, t, index_topk]` rows of the KV cache's `layer`, which held `seen` tokens before these."""
    q, new = _project(indexer, hidden, q_latent)
    rope, interleaved = indexer.qk_rope_head_dim, indexer.interleaved
    q, new = (
        torch.cat((rotate(each[..., :rope], angles, interleaved=interleaved), each[..., rope:]), 3)
        for each in (q, new[:, :, None])
    )
    new = new[:, :, 0]
    keys = new if layer is None else add_index_rows(layer, new, seen)
    first = _first_position(seen, padding, hidden)
    if padding.start is not None:
        positions = _count_from(first, hidden.shape[1], hidden)
        moved = _take(new, positions + padding.start[:, None] - seen)
        _put(keys, positions, moved)
    return _select(indexer, hidden, q, keys, first, padding, pool=1, tail=False)


def choose_pools(
    indexer: Any, hidden: Tensor, q_latent: Tensor, padding: Padding, layer: Any, seen: int | Tensor
) -> Tensor:
    """The same for an indexer that chooses whole pools. Only the pools that these tokens can complete are pooled."""
    q, new = _project(indexer, hidden, q_latent)
    gates = F.linear(hidden, indexer.index_kpool_compress_gate).to(new.dtype)
    pool, bias, first = indexer.index_kpool, indexer.index_kpool_compress_ape, _first_position(seen, padding, hidden)
    rows = torch.cat((new, gates), 2)
    if layer is None:
        keys = new.new_zeros(new.shape[0], new.shape[1] // pool, new.shape[2])
    else:
        rows, keys = add_index_rows(layer, rows, seen), pooled_keys(layer, pool, new.shape[2])
    if keys.shape[1]:
        # A pool that is not yet whole gets a wrong key, which no query sees before it is written again. One past the
        # end becomes a repeat of the last, and writes the same key twice.
        pools = _count_from(first // pool, (hidden.shape[1] + pool - 1) // pool, hidden).clamp(max=keys.shape[1] - 1)
        members = (pools[:, :, None] * pool + torch.arange(pool, device=pools.device)).flatten(1)
        members = members if padding.start is None else members + padding.start[:, None]
        member_keys, member_gates = _take(rows, members).chunk(2, 2)
        _put(keys, pools, pool_keys(member_keys, member_gates, bias))
    return _select(indexer, hidden, q, keys, first, padding, pool=pool, tail=indexer.index_kpool_always_select_tail)


def _project(indexer: Any, hidden: Tensor, q_latent: Tensor) -> tuple[Tensor, Tensor]:
    q = indexer.wq_b(q_latent).unflatten(2, (indexer.n_heads, indexer.head_dim))
    # Autocast leaves the norm in float32, and a cache in float32 would be cast whole at every step.
    return q, indexer.k_norm(indexer.wk(hidden)).to(q.dtype)


def _first_position(seen: int | Tensor, padding: Padding, like: Tensor) -> int | Tensor:
    """Negative for a sequence whose first new token is left padding."""
    if padding.start is not None:
        return seen - padding.start
    return seen.expand(like.shape[0]) if isinstance(seen, Tensor) else seen


def _count_from(first: int | Tensor, count: int, like: Tensor) -> Tensor:
    """`[batch, count]` consecutive numbers from `first`, or from 0 if that is more."""
    steps = torch.arange(count, device=like.device)
    return (steps + (first.clamp(min=0)[:, None] if isinstance(first, Tensor) else first)).expand(like.shape[0], -1)


def _take(rows: Tensor, which: Tensor) -> Tensor:
    return rows.gather(1, which.clamp(max=rows.shape[1] - 1)[:, :, None].expand(-1, -1, rows.shape[2]))


def _put(rows: Tensor, which: Tensor, new: Tensor) -> None:
    rows.scatter_(1, which[:, :, None].expand_as(new), new.to(rows.dtype))


def _select(
    indexer: Any, hidden: Tensor, q: Tensor, keys: Tensor, first: int | Tensor, padding: Padding,
    *, pool: int, tail: bool,
) -> Tensor:  # fmt: skip
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float() * indexer.n_heads**-0.5
    chosen = select_keys(
        q, keys.to(q.dtype), weights, indexer.index_topk // pool,
        first_pos=first, pool=pool, scale=indexer.softmax_scale, tail=tail,
    )  # fmt: skip
    if padding.start is not None:
        chosen = torch.where(chosen < 0, chosen, chosen + padding.start.int()[:, None, None])
    return chosen if padding.real is None else chosen.masked_fill_(~padding.real[:, :, None], -1)
