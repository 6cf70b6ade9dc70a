"""Kolibri's selection in two stages: a shortlist of blocks, which later layers share, and the best tokens in those."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.operators import define_operator
from sparsemesh.hf.sparse.stretches import PLACES, stretches
from sparsemesh.selection.api import select_topk
from sparsemesh.sparse.api import index_scores


def _new_lists(count: int, size: int, q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], count, dtype=torch.int32)


def _scores(q: Tensor, keys: Tensor, positions: Tensor, pool: int) -> Tensor:
    """With no scale, sums of values that were rounded to 4 bits are mostly exact, and so tie as they do in stock."""
    return index_scores(q, keys, q.new_ones(q.shape[:3]), first_pos=positions[:, 0], pool=pool, scale=1.0)


def _shortlist(
    count: int, size: int, q: Tensor, means: Tensor, tokens: int, rows: Tensor, starts: Tensor, segments: Tensor | None
) -> Tensor:
    """The `count` best whole blocks, counted from each query's start. It is not used by one that sees no more."""
    chosen = _new_lists(count, size, q).fill_(-1)
    for own, origin, end in stretches(q, tokens, segments, -(-4 // size), count * size):
        seen = means[own[0], origin // size :][:, : (end - origin) // size]
        chosen[own] = select_topk(_scores(q[own], seen, rows[own] - starts[own], size), count)
    return chosen


def _select(
    count: int, size: int, q: Tensor, keys: Tensor, shortlist: Tensor | None, first: int, latest: int,
    rows: Tensor, starts: Tensor, segments: Tensor | None,
) -> Tensor:  # fmt: skip
    """`count` rows for each query, among them its `first` and its `latest`."""
    chosen = _new_lists(count, size, q).copy_(torch.arange(count, device=q.device)).add_(starts[..., None])
    chosen.masked_fill_(chosen > rows[..., None], -1)
    for own, origin, end in stretches(q, keys.shape[1], segments, 8, count):
        scores = _scores(q[own], keys[own[0], origin:end], rows[own] - origin, 1)
        positions = torch.arange(origin, end, device=q.device) - starts[own][:, :1, None]
        lengths = (rows[own] - starts[own] + 1)[..., None]
        if shortlist is not None:
            blocks = (end - origin) // size + 2  # The last stands for -1.
            is_out = (lengths > max(count, shortlist.shape[2] * size)).repeat(1, 1, blocks)
            is_out.scatter_(2, shortlist[own].long() % blocks, False)
            scores.masked_fill_(is_out.gather(2, (positions.clamp(min=0) // size).expand_as(scores)), -torch.inf)
        scores.masked_fill_((positions < first) | (positions >= lengths - latest), torch.finfo(scores.dtype).max)
        best = select_topk(scores.masked_fill_((positions < 0) | (positions >= lengths), -torch.inf), count)
        chosen[own] = torch.where(best < 0, best, best + origin)
    return chosen


shortlist_blocks = define_operator(
    f"shortlist_blocks(int count, int size, Tensor q, Tensor means, SymInt tokens, {PLACES}) -> Tensor",
    _shortlist,
    _new_lists,
)
select_shortlisted = define_operator(
    f"select_shortlisted(int count, int size, Tensor q, Tensor keys, Tensor? shortlist, int first, int latest,"
    f" {PLACES}) -> Tensor",
    _select,
    _new_lists,
)
