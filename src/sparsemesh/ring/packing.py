"""Dealing packed documents. A token's work is its place in its document, and no longer its place in the sequence.

A zigzag of each document would balance that, but in many small blocks. So there are two other ways: from both ends,
which makes the fewest blocks, and in chunks, which balances better where documents span many ranks.
"""

from bisect import bisect_left
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from sparsemesh.ring.deal import Deal, Spans, even_shares, joined

_KEYS_A_QUERY = 2**8
"""A query costs about so many keys more than it sees, for reading it and writing its result."""
_KEYS_A_VISIT, _PAIRS_A_VISIT = 2**9, 2**18
"""About what each further block costs a chunk: every query is read and merged again, and kernels are launched."""
_PAIRS_A_CUT, _TOLERANCE = 2**21, 0.1
"""To spare the host a cut's blocks, a rank may have so much more work, but no more than this share."""
_CHUNK_SIZES, _GRAINS = 4, 32


class _Piece(NamedTuple):
    """Places in the document that begins at `origin`. Pieces sort by how many keys their last token sees."""

    stop: int
    start: int
    origin: int

    @property
    def size(self) -> int:
        return self.stop - self.start


Hands = list[list[_Piece]]


def packed(bounds: Sequence[int], ranks: int) -> Deal:
    """Shards differ by one token at most."""
    largest = 1 << max(bounds[-1] // ranks, 1).bit_length() >> 1
    tries = (_in_chunks(bounds, ranks, max(largest >> halvings, 1)) for halvings in range(_CHUNK_SIZES))
    few, (_, many) = _from_both_ends(bounds, ranks), min(tries, key=lambda each: each[0])
    hands = few if max(map(_work, few)) <= max(map(_work, many)) + 2 * _PAIRS_A_CUT else many
    return Deal(tuple(map(_spans, hands)), tuple(bounds), ragged=True)


def _spans(hand: list[_Piece]) -> Spans:
    return joined(range(piece.origin + piece.start, piece.origin + piece.stop) for piece in hand)


def _work(pieces: list[_Piece]) -> float:
    return sum(piece.size * ((piece.start + piece.stop) / 2 + _KEYS_A_QUERY) for piece in pieces)


def _from_both_ends(bounds: Sequence[int], ranks: int) -> Hands:
    """Each rank takes from the shortest documents and the longest, in the proportion that evens the work."""
    left = [_Piece(stop - start, 0, start) for start, stop in pairwise(bounds)]
    work, hands = _work(left), []
    for rank, size in enumerate(even_shares(bounds[-1], ranks)):
        left.sort()
        hand, left = _take(left, size, _heavy_tokens(left, size, work / (ranks - rank)))
        hands.append(hand)
        work -= _work(hand)
    return hands


def _heavy_tokens(pieces: list[_Piece], size: int, due: float) -> int:
    """How many of a shard's tokens to take from the heavy end."""

    def excess(heavy: int) -> float:
        return _work(_take(pieces, size, heavy)[0]) - due

    def nearest(counts: list[int]) -> int:
        at = bisect_left(counts, 0.0, key=excess)
        return min(counts[max(at - 1, 0) : at + 1], key=lambda count: abs(excess(count)))

    ends = accumulate((piece.size for piece in reversed(pieces)), initial=0)
    uncut = nearest([*takewhile(size.__ge__, ends)])
    if abs(excess(uncut)) <= min(_PAIRS_A_CUT, _TOLERANCE * due):
        return uncut
    return nearest([size * grain // _GRAINS for grain in range(_GRAINS + 1)])


def _take(pieces: list[_Piece], size: int, heavy: int) -> tuple[list[_Piece], list[_Piece]]:
    """`size` tokens, of which the last `heavy` are the very last, and what is left."""
    hand, left = [], pieces.copy()
    for end, count in ((0, size - heavy), (-1, heavy)):
        while count:
            taken = left.pop(end)
            if taken.size > count and end:
                left.append(taken._replace(stop=taken.stop - count))
                taken = taken._replace(start=taken.stop - count)
            elif taken.size > count:
                left.insert(0, taken._replace(start=taken.start + count))
                taken = taken._replace(stop=taken.start + count)
            hand.append(taken)
            count -= taken.size
    return hand, left


def _in_chunks(bounds: Sequence[int], ranks: int, size: int) -> tuple[float, Hands]:
    """The busiest rank's work, and the hands. The densest chunk goes to the rank that lacks most work for its room."""

    def chunk(start: int, stop: int, origin: int) -> tuple[float, int, int, int]:
        """Its tokens' mean work comes first, negated for the heap."""
        visits = min(-(-(start - origin) // size), ranks)
        return (
            -((start + stop + 1) / 2 - origin + (_KEYS_A_VISIT + _PAIRS_A_VISIT / size) * visits),
            start,
            stop,
            origin,
        )

    chunks = sorted(chunk(at, min(at + size, b), a) for a, b in pairwise(bounds) for at in range(a, b, size))
    share = sum(work * (start - stop) for work, start, stop, _ in chunks) / ranks
    room, loads, hands = even_shares(bounds[-1], ranks), [0.0] * ranks, [list[_Piece]() for _ in range(ranks)]
    while chunks:
        work, start, stop, origin = heappop(chunks)
        taken = min(stop - start, max(room))
        rank = max((r for r in range(ranks) if room[r] >= taken), key=lambda r: (share - loads[r]) / room[r])
        if start + taken < stop:
            heappush(chunks, chunk(start + taken, stop, origin))
            work = chunk(start, start + taken, origin)[0]
        hands[rank].append(_Piece(start + taken - origin, start - origin, origin))
        room[rank], loads[rank] = room[rank] - taken, loads[rank] - work * taken
    return max(loads), hands
