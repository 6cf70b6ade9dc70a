"""Partitioning packed documents. A token's work is its place in its document, and no longer its place in the sequence.

A zigzag of each document would balance that, but in many small blocks. So there are two other ways: from both ends,
which makes the fewest blocks, and in chunks, which balances better where documents span many ranks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from sparsemesh.ring.partition import Partition, Spans, even_split, joined

_KEYS_A_QUERY = 2**8
"""A query costs about so many keys more than it sees, for reading it and writing its result."""
_KEYS_A_BLOCK, _PAIRS_A_BLOCK = 2**9, 2**18
"""About what each further block costs a chunk: every query is read and merged again, and kernels are launched."""
_PAIRS_A_CUT, _TOLERANCE = 2**21, 0.1
"""To spare the host a cut's blocks, a rank may have so much more work, but no more than this fraction."""
_CHUNK_SIZES, _GRAINS = 4, 32


class _Piece(NamedTuple):
    """Places in the document that begins at `origin`. Pieces sort by how many keys their last token sees."""

    stop: int
    start: int
    origin: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def work(self) -> float:
        return (self.stop - self.start) * ((self.start + self.stop) / 2 + _KEYS_A_QUERY)


class _Line:
    """Pieces laid end to end, so that a range of their tokens is found by bisection."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self.pieces, self._starts = pieces, list(accumulate((piece.size for piece in pieces), initial=0))
        self._works = list(accumulate((piece.work for piece in pieces), initial=0.0))
        self.tokens, self.work = self._starts[-1], self._works[-1]

    def work_before(self, token: int) -> float:
        """That of the line's first so many tokens."""
        whole = bisect_right(self._starts, token) - 1
        return self._works[whole] + _work(self.between(self._starts[whole], token))

    def between(self, start: int, stop: int) -> list[_Piece]:
        """The pieces that hold these tokens of the line, with the outer two cut to fit."""
        if start == stop:
            return []
        first, end = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        found = self.pieces[first:end]
        found[0] = found[0]._replace(start=found[0].start + start - self._starts[first])
        found[-1] = found[-1]._replace(stop=found[-1].stop + stop - self._starts[end])
        return found


Shards = list[list[_Piece]]


def packed(bounds: Sequence[int], ranks: int) -> Partition:
    """Shards differ by one token at most."""
    shards = _from_both_ends(bounds, ranks)
    works = list(map(_work, shards))
    # Chunks make more blocks, so they have to get the busiest rank below this. None gets it below the mean.
    if (to_beat := max(works) - 2 * _PAIRS_A_CUT) > sum(works) / ranks:
        largest = 1 << max(bounds[-1] // ranks, 1).bit_length() >> 1
        tries = (_in_chunks(bounds, ranks, max(largest >> halvings, 1)) for halvings in range(_CHUNK_SIZES))
        _, chunked = min(tries, key=lambda each: each[0])
        shards = chunked if max(map(_work, chunked)) < to_beat else shards
    return Partition(tuple(map(_spans, shards)), tuple(bounds), ragged=True)


def _spans(shard: list[_Piece]) -> Spans:
    return joined(range(piece.origin + piece.start, piece.origin + piece.stop) for piece in shard)


def _work(pieces: list[_Piece]) -> float:
    return sum(piece.work for piece in pieces)


def _from_both_ends(bounds: Sequence[int], ranks: int) -> Shards:
    """Each rank takes from the shortest documents and the longest, in the proportion that evens the work."""
    # Made in their order, they also lie so in memory, and walking very many of them does not miss the cache.
    order = sorted(range(len(bounds) - 1), key=[stop - start for start, stop in pairwise(bounds)].__getitem__)
    left = [_Piece(bounds[at + 1] - bounds[at], 0, bounds[at]) for at in order]
    shards = []
    for rank, size in enumerate(even_split(bounds[-1], ranks)):
        left.sort()
        line = _Line(left)
        heavy = _heavy_tokens(line, size, line.work / (ranks - rank))
        first, last = size - heavy, line.tokens - heavy
        shards.append(line.between(0, first) + line.between(last, line.tokens))
        left = line.between(first, last)
    return shards


def _heavy_tokens(line: _Line, size: int, due: float) -> int:
    """How many of a shard's tokens to take from the heavy end."""

    def excess(heavy: int) -> float:
        return line.work_before(size - heavy) + line.work - line.work_before(line.tokens - heavy) - due

    def nearest(counts: list[int]) -> int:
        at = bisect_left(counts, 0.0, key=excess)
        return min(counts[max(at - 1, 0) : at + 1], key=lambda count: abs(excess(count)))

    ends = accumulate((piece.size for piece in reversed(line.pieces)), initial=0)
    uncut = nearest([*takewhile(size.__ge__, ends)])
    if abs(excess(uncut)) <= min(_PAIRS_A_CUT, _TOLERANCE * due):
        return uncut
    return nearest([size * grain // _GRAINS for grain in range(_GRAINS + 1)])


def _in_chunks(bounds: Sequence[int], ranks: int, size: int) -> tuple[float, Shards]:
    """The busiest rank's work, and the shards. The densest chunk goes to the rank that lacks most work for its room."""

    def chunk(start: int, stop: int, origin: int) -> tuple[float, int, int, int]:
        """Its tokens' mean work comes first, negated for the heap."""
        blocks = min(-(-(start - origin) // size), ranks)
        return (
            -((start + stop + 1) / 2 - origin + (_KEYS_A_BLOCK + _PAIRS_A_BLOCK / size) * blocks),
            start,
            stop,
            origin,
        )

    chunks = sorted(chunk(at, min(at + size, b), a) for a, b in pairwise(bounds) for at in range(a, b, size))
    mean = sum(work * (start - stop) for work, start, stop, _ in chunks) / ranks
    room, loads, shards = even_split(bounds[-1], ranks), [0.0] * ranks, [list[_Piece]() for _ in range(ranks)]
    while chunks:
        work, start, stop, origin = heappop(chunks)
        taken = min(stop - start, max(room))
        rank = max((r for r in range(ranks) if room[r] >= taken), key=lambda r: (mean - loads[r]) / room[r])
        if start + taken < stop:
            heappush(chunks, chunk(start + taken, stop, origin))
            work = chunk(start, start + taken, origin)[0]
        shards[rank].append(_Piece(start + taken - origin, start - origin, origin))
        room[rank], loads[rank] = room[rank] - taken, loads[rank] - work * taken
    return max(loads), shards
