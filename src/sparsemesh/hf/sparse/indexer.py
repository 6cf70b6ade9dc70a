"""The indexers: which cached tokens each query attends to.

Keys are scored in each sequence's own positions, from its first real token. So left padding needs no mask, and pools
begin where they should. The chosen positions are then moved back to the KV cache's rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsemesh.hf.sparse.cache import add_index_rows, pooled_keys
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.fp8_index import is_packed, pack_keys, select_tokens
from sparsemesh.hf.sparse.lesson import Index, learning
from sparsemesh.hf.sparse.padding import Layout, Padding
from sparsemesh.hf.sparse.rotary import Angles, rotate
from sparsemesh.hf.sparse.within import select_within
from sparsemesh.sparse import reference
from sparsemesh.sparse.api import pool_keys, select_keys


class Indexer(nn.Module):
    """What `patch` freezes."""


class _LatentIndexer(Indexer):
    in_fp8 = False
    """Whether it selects and caches in FP8, which only a `TokenIndexer` can. Its loss takes unrounded values."""

    def queries(self: Any, hidden: Tensor, given: Tensor) -> Tensor:
        """`[batch, t, heads, dim]`, from the layer's input and what the layer made `for_indexer`."""
        q: Tensor = self.wq_b(given).unflatten(2, (self.n_heads, self.head_dim))
        return q

    def new_keys(self: Any, hidden: Tensor, q: Tensor) -> Tensor:
        """`[batch, t, dim]`. The norm may be in float32, and such a cache would be cast whole at every step."""
        keys: Tensor = self.k_norm(self.wk(hidden).to(self.k_norm.weight.dtype))
        return keys.to(q.dtype)

    def head_weights(self: Any, hidden: Tensor) -> Tensor:
        """`[batch, t, heads]`."""
        dtype = self.weights_proj.weight.dtype
        weights = self.weights_proj(hidden.to(dtype) if dtype.is_floating_point else hidden).float()
        scaled: Tensor = weights * self.n_heads**-0.5
        return scaled

    def choose(
        self: Any, weights: Tensor, q: Tensor, keys: Tensor, layout: Layout, seen: int | Tensor, pool: int, tail: bool
    ) -> Tensor:
        """Rows of the KV cache."""
        chosen = select(q, keys, weights, self.index_topk // pool, layout, seen, pool, tail, self.softmax_scale)
        return in_cache_rows(chosen, layout)


class TokenIndexer(_LatentIndexer):
    """It chooses single tokens."""

    spare = 0
    interleaved = True
    """Whether the rotary pairs are neighbours, and not half a row apart."""
    rotates_last = False
    """Whether the rotary part ends a head, and does not begin it."""

    def forward(
        self: Any, hidden: Tensor, given: Tensor, angles: Angles | None, layout: Layout, layer: Any, seen: int | Tensor,
        learns: bool = False,
    ) -> Any:  # fmt: skip
        """`[batch, t, index_topk]` rows of the KV cache's `layer`, which held `seen` tokens before these.

        If it `learns`, also the `Index` of the new tokens.
        """
        with learning(learns):
            hidden = hidden.detach()
            q, weights = self.queries(hidden, given.detach()), self.head_weights(hidden)
            new = self.new_keys(hidden, q)
            if angles is not None:
                angles = angles[0].detach(), angles[1].detach()  # Mistral learns them.
                q, new = self.rotated(q, angles), self.rotated(new[:, :, None], angles)[:, :, 0]
            if isinstance(layout, Documents):
                new = layout.gathered(new)
        with torch.no_grad():
            rows = pack_keys(new.detach()) if self.in_fp8 else new
            own = rows.clone() if learns else rows  # Left padding moves the keys in place.
            keys = own if layer is None else add_index_rows(layer, own, seen)
            if isinstance(layout, Padding) and layout.start is not None:
                positions = _count_from(seen - layout.start, hidden.shape[1], hidden)
                _put(keys, positions, take(rows, positions + layout.start[:, None] - seen))
            chosen = self.choose(weights.detach(), q.detach(), keys, layout, seen, 1, False)
        return (chosen, Index(q, weights, new, self.softmax_scale, chosen)) if learns else chosen

    def rotated(self: Any, x: Tensor, angles: Angles) -> Tensor:
        """Of `x [batch, t, heads, dim]`."""
        first = self.head_dim - self.qk_rope_head_dim if self.rotates_last else 0
        before, rope, after = x.tensor_split((first, first + self.qk_rope_head_dim), 3)
        return torch.cat((before, rotate(rope, angles, interleaved=self.interleaved), after), 3)


class PoolIndexer(_LatentIndexer):
    """It chooses whole pools, and has no rotary part."""

    @property
    def spare(self: Any) -> int:
        """The columns that each cached token lends to the pooled keys."""
        return -(-int(self.head_dim) // int(self.index_kpool))

    def forward(
        self: Any, hidden: Tensor, given: Tensor, angles: None, layout: Layout, layer: Any, seen: int | Tensor,
        learns: bool = False,
    ) -> Any:  # fmt: skip
        """The rows of the KV cache that each query attends to. If it `learns`, also the `Index` of the new tokens."""
        pool, bias, tail = self.index_kpool, self.index_kpool_compress_ape, self.index_kpool_always_select_tail
        with learning(learns):
            hidden = hidden.detach()
            q, weights = self.queries(hidden, given.detach()), self.head_weights(hidden)
            gates = F.linear(hidden, self.index_kpool_compress_gate).to(q.dtype)
            rows = torch.cat((self.new_keys(hidden, q), gates), 2)
            if isinstance(layout, Documents):
                rows = layout.gathered(rows)
        with torch.no_grad():
            if isinstance(layout, Documents):
                keys = _pooled(rows.detach(), layout.pools(pool)[0], bias)
            else:
                keys = _with_new_pools(rows.detach(), bias, layout, layer, seen)
            chosen = self.choose(weights.detach(), q.detach(), keys, layout, seen, pool, tail)
        if not learns:
            return chosen
        keys, listed = by_token(partial(_pooled_with_graph, rows, bias=bias), pool, rows.shape[1], layout, chosen)
        return chosen, Index(q, weights, keys, self.softmax_scale, listed)


def by_token(
    pooled: Callable[[Tensor], Tensor], pool: int, tokens: int, layout: Layout, chosen: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's pool's key, and the `chosen` tokens without those of a pool that is not yet whole.

    A loss over those tokens has the gradient of one over their pools. `pooled` makes keys from their members' rows.
    """
    batch, device = len(chosen), chosen.device
    places, count = torch.arange(tokens, device=device), tokens // pool
    if isinstance(layout, Documents):
        members, origins, rows, own = layout.pools(pool)[0], layout.origins, layout.rows, layout.own_origins()
        numbers = origins // pool + (places - origins) // pool
    else:
        rows, own = places, places.new_zeros(batch, 1) if layout.start is None else layout.start[:, None]
        members, numbers = own[..., None] + places[: count * pool].view(count, pool), (places - own) // pool
    keys = F.pad(pooled(members), (0, 0, 0, 1))  # There may be no whole pool at all.
    ends = rows + 1 - (rows + 1 - own) % pool
    return take(keys, numbers.clamp(min=0)), chosen.masked_fill(chosen >= ends[..., None], -1)


def _pooled_with_graph(rows: Tensor, members: Tensor, bias: Tensor) -> Tensor:
    keys, gates = take(rows, members.flatten(1)).chunk(2, 2)
    return reference.pool_keys(keys, gates, bias)


def _pooled(rows: Tensor, members: Tensor, bias: Tensor) -> Tensor:
    keys, gates = take(rows, members.flatten(1)).chunk(2, 2)
    return pool_keys(keys, gates, bias)


def _with_new_pools(new: Tensor, bias: Tensor, padding: Padding, layer: Any, seen: int | Tensor) -> Tensor:
    """All the pooled keys. Only the pools that the `new` keys and gates can complete are pooled."""
    (batch, tokens, _), (pool, dim) = new.shape, bias.shape
    if layer is None:
        rows, keys = new, new.new_zeros(batch, tokens // pool, dim)
    else:
        rows, keys = add_index_rows(layer, new, seen), pooled_keys(layer, pool, dim)
    put_new_pools(keys, lambda members: _pooled(rows, members, bias), pool, tokens, padding, seen)
    return keys


def put_new_pools(
    keys: Tensor, pooled: Callable[[Tensor], Tensor], pool: int, tokens: int, padding: Padding, seen: int | Tensor
) -> None:
    """Write the `keys` that some new tokens can complete. `pooled` makes them from their members' rows."""
    if keys.shape[1]:
        # A pool that is not yet whole gets a wrong key, which no query sees before it is written again. One past the
        # end becomes a repeat of the last, and writes the same key twice.
        first = _first_position(seen, padding, keys) // pool
        pools = _count_from(first, (tokens + pool - 1) // pool, keys).clamp(max=keys.shape[1] - 1)
        members = pools[:, :, None] * pool + torch.arange(pool, device=pools.device)
        members = members if padding.start is None else members + padding.start[:, None, None]
        _put(keys, pools, pooled(members))


def select(
    q: Tensor, keys: Tensor, weights: Tensor, select_k: int, layout: Layout, seen: int | Tensor,
    pool: int, tail: bool, scale: float,
) -> Tensor:  # fmt: skip
    """`select_keys`. Tokens count from the first real one of a padded row, and from the start of a packed one.

    Keys that are single tokens may be packed in FP8.
    """
    keys = keys if is_packed(keys) else keys.to(q.dtype)
    if isinstance(layout, Documents):
        places = layout.rows, layout.own_origins(), layout.segments
        chosen: Tensor = select_within(select_k, pool, tail, scale, q, keys, weights, *places)
        return chosen
    first = _first_position(seen, layout, q)
    if is_packed(keys):
        return select_tokens(q, keys, weights, select_k, first, scale)
    return select_keys(q, keys, weights, select_k, first_pos=first, pool=pool, scale=scale, tail=tail)


def in_cache_rows(chosen: Tensor, layout: Layout) -> Tensor:
    """What `select` gave, as rows of the KV cache. Padding gets none."""
    if isinstance(layout, Documents):
        return chosen
    if layout.start is not None:
        chosen = torch.where(chosen < 0, chosen, chosen + layout.start.int()[:, None, None])
    return chosen if layout.real is None else chosen.masked_fill_(~layout.real[:, :, None], -1)


def _first_position(seen: int | Tensor, padding: Padding, like: Tensor) -> int | Tensor:
    """Negative for a sequence whose first new token is left padding."""
    if padding.start is not None:
        return seen - padding.start
    return seen.expand(like.shape[0]) if isinstance(seen, Tensor) else seen


def _count_from(first: int | Tensor, count: int, like: Tensor) -> Tensor:
    """`[batch, count]` consecutive numbers from `first`, or from 0 if that is more."""
    steps = torch.arange(count, device=like.device)
    return (steps + (first.clamp(min=0)[:, None] if isinstance(first, Tensor) else first)).expand(like.shape[0], -1)


def take(rows: Tensor, which: Tensor) -> Tensor:
    """Of `rows [batch, tokens, dim]`, those at `which [batch, n]`. Past the end, the last."""
    return rows.gather(1, which.clamp(max=rows.shape[1] - 1)[:, :, None].expand(-1, -1, rows.shape[2]))


def _put(rows: Tensor, which: Tensor, new: Tensor) -> None:
    rows.scatter_(1, which[:, :, None].expand_as(new), new.to(rows.dtype))
