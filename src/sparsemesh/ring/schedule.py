"""What one rank computes, receives and sends at each step.

At each step all ranks look the same distance around the ring. A KV block comes straight from the rank that owns it, so
nothing is sent that its receiver does not use, and its gradient returns in one hop and is summed there.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from sparsemesh.ring.blocks import Block, Window, cut, shifted
from sparsemesh.ring.comm import Communicator
from sparsemesh.ring.partition import Partition, Segment, Spans, joined


class KVBlock(NamedTuple):
    """Consecutive rows of a rank's keys and values, and the attention blocks that read them."""

    keys: range
    blocks: tuple[Block, ...]
    """Their keys count from the KV block's start."""


class Step(NamedTuple):
    """This rank's queries meet KV blocks of `source`, while `target`'s queries meet the `sent` rows of this rank."""

    source: int
    kv_blocks: tuple[KVBlock, ...]
    target: int
    sent: Spans


Pairing = Callable[[int, int], list[Block]]
"""The blocks of one rank's queries against another's keys."""


def pairing(partition: Partition, queries: tuple[Spans, ...], window: Window) -> Pairing:
    """`queries` has each rank's. They are its own tokens in a split by sequence, and all in a split by head."""
    segments = cache(partition.segments)

    @cache
    def blocks(reader: int, owner: int) -> list[Block]:
        mine, theirs = segments(queries[reader]), segments(partition.spans[owner])
        if mine == theirs and window.back >= partition.length:
            mine = theirs = _without_gaps(mine)
        return cut(mine, theirs, window, partition.ragged)

    return blocks


def schedule(blocks: Pairing, rank: int, ranks: int) -> list[Step]:
    """The rank's own keys come first, and then the nearest on either side, which are all that a window needs."""
    steps = []
    for distance in sorted(range(ranks), key=lambda distance: min(distance, ranks - distance)):
        source, target = (rank - distance) % ranks, (rank + distance) % ranks
        sent = joined(block.keys for block in blocks(target, rank))
        steps.append(Step(source, _kv_blocks(blocks(rank, source)), target, sent))
    return steps


def _kv_blocks(blocks: list[Block]) -> tuple[KVBlock, ...]:
    return tuple(
        KVBlock(keys, tuple(b._replace(keys=shifted(b.keys, -keys.start)) for b in blocks if b.keys.start in keys))
        for keys in joined(block.keys for block in blocks)
    )


def _without_gaps(segments: list[Segment]) -> list[Segment]:
    """With no window only the order of tokens matters, so a shard's part of a document is one square against itself."""
    rows: dict[int, range] = {}
    for segment in segments:
        own = shifted(segment.tokens, segment.offset)
        rows[segment.document] = range(rows.get(segment.document, own).start, own.stop)
    return [Segment(document, tokens, 0) for document, tokens in rows.items()]


class RankPlan:
    """One rank's side of a plan, with its schedules. It needs no process group, so one process can play every rank."""

    def __init__(self, partition: Partition, comm: Communicator, first: int = 0, fingerprint: int = 0) -> None:
        """Tokens before `first` are only keys. `fingerprint` tells the partitions of different ranks apart."""
        self.partition, self.comm, self.first, self.fingerprint = partition, comm, first, fingerprint
        self.rank, self.ranks, self.queries = comm.rank, len(partition.spans), partition.since(first)
        self._pairings: dict[tuple[Window, int | None], Pairing] = {}
        self._steps: dict[tuple[Window, int | None], list[Step]] = {}

    def blocks(self, window: Window, shared: int | None = None) -> Pairing:
        """In a split by head, every rank has the last `shared` tokens as its queries."""
        if (key := (window, shared)) not in self._pairings:
            end = self.partition.length
            queries = self.queries if shared is None else ((range(end - shared, end),),) * self.ranks
            self._pairings[key] = pairing(self.partition, queries, window)
        return self._pairings[key]

    def steps(self, window: Window, shared: int | None = None) -> list[Step]:
        """This rank's schedule."""
        if (key := (window, shared)) not in self._steps:
            self._steps[key] = schedule(self.blocks(*key), self.rank, self.ranks)
        return self._steps[key]
