"""What one rank computes, receives and sends at each step.

At each step all ranks look the same distance around the ring. A tile comes straight from the rank that owns it, so
nothing is sent that its receiver does not use, and a gradient goes home in one hop and is summed there.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from sparsemesh.ring.blocks import Block, Reach, cut, shifted
from sparsemesh.ring.deal import Deal, Run, Spans, joined


class Tile(NamedTuple):
    """Consecutive rows of a rank's keys and values, and the blocks that read them."""

    keys: range
    blocks: tuple[Block, ...]
    """Their keys count from the tile's start."""


class Step(NamedTuple):
    """This rank's queries meet tiles of `source`, while `target`'s queries meet the `lent` rows of this rank."""

    source: int
    tiles: tuple[Tile, ...]
    target: int
    lent: Spans


Pairing = Callable[[int, int], list[Block]]
"""The blocks of one rank's queries against another's keys."""


def pairing(deal: Deal, queries: tuple[Spans, ...], reach: Reach) -> Pairing:
    """`queries` has each rank's. They are its own tokens in a split by sequence, and all in a split by head."""
    runs = cache(deal.runs)

    @cache
    def blocks(reader: int, owner: int) -> list[Block]:
        mine, theirs = runs(queries[reader]), runs(deal.spans[owner])
        if mine == theirs and reach.back >= deal.length:
            mine = theirs = _without_gaps(mine)
        return cut(mine, theirs, reach, deal.ragged)

    return blocks


def schedule(blocks: Pairing, rank: int, ranks: int) -> list[Step]:
    """The rank's own keys come first, and then the nearest on either side, which are all that a window needs."""
    steps = []
    for distance in sorted(range(ranks), key=lambda distance: min(distance, ranks - distance)):
        source, target = (rank - distance) % ranks, (rank + distance) % ranks
        step = Step(source, _tiles(blocks(rank, source)), target, joined(block.keys for block in blocks(target, rank)))
        steps.append(step)
    return steps


def _tiles(blocks: list[Block]) -> tuple[Tile, ...]:
    return tuple(
        Tile(keys, tuple(b._replace(keys=shifted(b.keys, -keys.start)) for b in blocks if b.keys.start in keys))
        for keys in joined(block.keys for block in blocks)
    )


def _without_gaps(runs: list[Run]) -> list[Run]:
    """With no window only the order of tokens matters, so a shard's part of a document is one square against itself."""
    rows: dict[int, range] = {}
    for run in runs:
        own = shifted(run.tokens, run.offset)
        rows[run.document] = range(rows.get(run.document, own).start, own.stop)
    return [Run(document, tokens, 0) for document, tokens in rows.items()]
