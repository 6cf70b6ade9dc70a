"""Which tokens go to which rank in which all-to-all. Working that out takes forward's one wait for the device.

A token is dispatched once to each rank that has any of its experts. A rank's dispatched tokens lie in **exchanges**:
first those to itself, which need no transfer, and then for each range of its tokens those to all others.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.moe.parallel.sizes import count_chunks, padded
from sparsemesh.moe.parallel.terms import DISPATCHED, PIECES, SLOTS, Table


class Exchange(NamedTuple):
    """One all-to-all: its rows of the outbound and of the inbound buffer, and how many of them each rank has."""

    outbound: slice
    inbound: slice
    to_each: list[int]
    from_each: list[int]
    tokens: int
    """This rank's tokens before this one have all their results here once it is back."""


class Schedule(NamedTuple):
    """The host's part of a dispatch plan. The device's is each token's places."""

    exchanges: list[Exchange]
    whole: Exchange
    """All dispatched tokens in order of rank, this rank's own among them. That is how the routing travels."""
    chunks: int
    capacity: int
    """The rows of an inbound buffer. Those after the last exchange's have no expert."""
    rows: int
    """The slots that this rank's experts get."""
    usual_rows: int
    """About those that the average rank's get."""

    @property
    def digest(self) -> int:
        """Of all its counts, for this process. It fits int32."""
        counts = [count for each in (*self.exchanges, self.whole) for count in (*each.to_each, *each.from_each)]
        return hash((self.rows, *counts)) % 2**31

    def by_chunk(self) -> Iterator[tuple[int, list[Exchange]]]:
        """Each exchange is a chunk, unless there is only one."""
        return enumerate([self.exchanges] if self.chunks == 1 else [[exchange] for exchange in self.exchanges])


def returned_width(width: int, tail: int, dtype: torch.dtype) -> int:
    """The columns of a row on its way back: `width` values, and then `tail` in float32 or wider.

    So the routing weights' gradient needs no all-to-all of its own. Such rows start at multiples of 32 bytes.
    """
    size = width * dtype.itemsize + tail * max(dtype.itemsize, 4)
    return -(-size // 32) * 32 // dtype.itemsize if tail else width


def transfer(
    inbound: Tensor, outbound: Tensor, exchange: Exchange, group: dist.ProcessGroup, back: bool = False
) -> Any:
    """Start an exchange on its way out, or on its way `back`. The tensors are its rows only."""
    if back:
        return dist.all_to_all_single(outbound, inbound, exchange.to_each, exchange.from_each, group, async_op=True)
    return dist.all_to_all_single(inbound, outbound, exchange.from_each, exchange.to_each, group, async_op=True)


def _dispatched(table: Table, first: int, end: int) -> list[int]:
    """For each rank, the tokens of these pieces."""
    return [sum(row[DISPATCHED + first : DISPATCHED + end]) for row in table]


def schedule_of(sent: Table, received: Table, tokens: int, experts: int, own: int, chunks: int | None) -> Schedule:
    """For rank `own`, from the counts of `read_counts`. Each rank has so many `experts`."""
    ranks, to_each, from_each = len(sent), _dispatched(sent, 0, PIECES), _dispatched(received, 0, PIECES)
    whole = Exchange(slice(0, sum(to_each)), slice(0, sum(from_each)), to_each, from_each, tokens)
    usual_rows = sum([row[1] for row in received]) // ranks
    chunks, staying = count_chunks(usual_rows, experts, ranks, chunks), slice(0, to_each[own])
    exchanges = [Exchange(staying, staying, [], [], 0)]
    transfers = 0 if ranks == 1 else max(chunks - 1, 1)
    for first, end in pairwise([0, *[PIECES * (cut + 1) // transfers for cut in range(transfers)]]):
        to_each, from_each = _dispatched(sent, first, end), _dispatched(received, first, end)
        to_each[own] = from_each[own] = 0
        left, came = exchanges[-1].outbound.stop, exchanges[-1].inbound.stop
        spans = slice(left, left + sum(to_each)), slice(came, came + sum(from_each))
        exchanges.append(Exchange(*spans, to_each, from_each, min(end * -(-tokens // PIECES), tokens)))
    rows = sum([sum(row[SLOTS:]) for row in received])
    return Schedule(exchanges, whole, chunks, padded(whole.inbound.stop), rows, padded(usual_rows, 3))
