"""One call of each op, as every path takes it. The last dimension of each tensor of values is contiguous."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_INDEX_KEY, WIDEST_VALUE, WIDEST_REST = 256, 512, 128
"""What the kernels hold on chip. The rest is the part of a key that is not its value."""


class KVCache(NamedTuple):
    """Rows of keys. Without a table, each sequence has one page: its own."""

    pages: Tensor
    """`[pages, page_size, dim]`."""
    table: Tensor | None = None
    """`[batch, n]`, int32 or int64."""

    @property
    def length(self) -> int:
        """The rows that a sequence can have."""
        return self.pages.shape[1] * (1 if self.table is None else self.table.shape[1])

    def of(self, sequences: slice) -> "KVCache":
        """That of some sequences."""
        return KVCache(self.pages[sequences]) if self.table is None else KVCache(self.pages, self.table[sequences])

    def up_to(self, length: int) -> "KVCache":
        """The first `length` rows of each sequence, and the remainder of their last page."""
        if self.table is None:
            return KVCache(self.pages[:, :length])
        return KVCache(self.pages, self.table[:, : -(-length // max(self.pages.shape[1], 1))])


class Scoring(NamedTuple):
    """A call of `index_scores`. Query t of sequence b is at `positions[b] + first_pos + t`."""

    q: Tensor
    """`[batch, t_q, heads, dim]`."""
    keys: KVCache
    weights: Tensor
    """`[batch, t_q, heads]`."""
    positions: Tensor | None
    """`[batch]`, int32 or int64. None stands for zeros."""
    first_pos: int
    pool: int
    scale: float

    def part(self, sequences: slice, queries: slice) -> "Scoring":
        """The same for some of the queries."""
        return self._replace(
            q=self.q[sequences, queries],
            keys=self.keys.of(sequences),
            weights=self.weights[sequences, queries],
            positions=None if self.positions is None else self.positions[sequences],
            first_pos=self.first_pos + queries.start,
        )


class Scales(NamedTuple):
    """What goes with a `Scoring` whose q and keys are e4m3. Both are float32, with any strides."""

    q: Tensor
    """`[batch, t_q, heads]`."""
    keys: Tensor
    """`[pages, page_size]`. Without a table it may go on past the last key."""

    def part(self, sequences: slice, queries: slice, is_paged: bool) -> "Scales":
        """The same for some of the queries."""
        return Scales(self.q[sequences, queries], self.keys if is_paged else self.keys[sequences])


class Attention(NamedTuple):
    """A call of `sparse_attention`."""

    q: Tensor
    """`[batch, t_q, heads, dim]`."""
    kv: KVCache
    indices: Tensor
    """`[batch, t_q, k]`, int32 or int64."""
    value_dim: int
    scale: float

    def part(self, sequences: slice, queries: slice) -> "Attention":
        """The same for some of the queries."""
        return self._replace(
            q=self.q[sequences, queries], kv=self.kv.of(sequences), indices=self.indices[sequences, queries]
        )


class Gradients(NamedTuple):
    """What backward reads beside the call, and what it fills. All are contiguous."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor
    grad_q: Tensor | None
    grad_kv: Tensor | None
    """In float32 or wider."""

    def part(self, sequences: slice, queries: slice, is_paged: bool) -> "Gradients":
        """The same for one of `chunks`, so that all stay contiguous."""
        *by_query, grad_kv = self
        parts = (None if each is None else each[sequences, queries] for each in by_query)
        return Gradients._make([*parts, grad_kv if is_paged or grad_kv is None else grad_kv[sequences]])


def chunks(q: Tensor, bytes_each: int, budget: int) -> Iterator[tuple[slice, slice]]:
    """The sequences and queries of q, in equal parts that need at most `budget` bytes, unless one query needs more.

    A part is whole sequences, or a stretch of one.
    """
    (batch, queries), most = q.shape[:2], max(budget // max(bytes_each, 1), 1)
    if queries <= most:
        sequences = most // max(queries, 1)
        yield from ((slice(first, first + sequences), slice(0, queries)) for first in range(0, batch, sequences))
        return
    step = -(-queries // -(-queries // most))
    for sequence in range(batch):
        yield from ((slice(sequence, sequence + 1), slice(first, first + step)) for first in range(0, queries, step))


def add_rows(cache: Tensor, targets: Tensor, rows: Tensor) -> None:
    """Add `rows [n, dim]` to the rows of a contiguous KV cache, in a fixed order under deterministic algorithms.

    Where a target is -1, the row is zeroed and added all the same, since leaving it out would wait for the device. Each
    such row goes to another place, because a long run of one index is summed serially.
    """
    flat, absent = cache.flatten(0, 1), targets < 0
    anywhere = torch.arange(len(targets), device=targets.device) % len(flat)
    flat.index_add_(0, torch.where(absent, anywhere, targets), rows.masked_fill_(absent[:, None], 0))
