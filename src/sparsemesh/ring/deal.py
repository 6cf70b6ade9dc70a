"""Which rank holds which tokens. This is arithmetic on the host, and every rank gets the same answer."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from typing import NamedTuple

Spans = tuple[range, ...]

PAGE = 256
"""Tokens that are added a few at a time stay on one rank until it is so far ahead, so that its spans stay few."""
_CHUNK_SIZES = 4
_KEYS_A_VISIT, _PAIRS_A_VISIT = 2**9, 2**18
"""About what each further block costs a chunk: every query is read and merged again, and kernels are launched."""


class Run(NamedTuple):
    """Consecutive tokens of one document, on one rank."""

    document: int
    tokens: range
    offset: int
    """A token's row in the shard, less its place in the sequence."""


class Deal(NamedTuple):
    """The whole sequence."""

    spans: tuple[Spans, ...]
    """Each rank's tokens. A shard holds them in the order of the sequence."""
    bounds: tuple[int, ...]
    """Where each document starts, and where the last one ends."""
    ragged: bool
    """Whether the next deal is likely to have other shapes."""

    @property
    def length(self) -> int:
        """The tokens of all ranks."""
        return self.bounds[-1]

    def since(self, first: int) -> tuple[Spans, ...]:
        """Each rank's tokens from this one on."""
        return tuple(
            tuple(range(max(span.start, first), span.stop) for span in spans if span.stop > first)
            for spans in self.spans
        )

    def runs(self, spans: Spans) -> list[Run]:
        """A shard's spans, cut where documents end."""
        runs, row = [], 0
        for span in spans:
            runs += [Run(document, tokens, row - span.start) for document, tokens in _by_document(span, self.bounds)]
            row += len(span)
        return runs

    def extended(self, count: int) -> "Deal":
        """With more tokens in the last document. No earlier token moves."""
        held, ranks = [sum(map(len, spans)) for spans in self.spans], range(len(self.spans))
        emptiest = sorted(ranks, key=held.__getitem__)
        if count >= PAGE:
            shares = dict(zip(emptiest, _even(count, len(ranks)), strict=True))
        else:
            last = next(rank for rank in ranks if self.spans[rank] and self.spans[rank][-1].stop == self.length)
            shares = {last if held[last] - min(held) < PAGE else emptiest[0]: count}
        new = dict(zip(shares, _end_to_end(shares.values(), self.length), strict=True))
        spans = (joined([*self.spans[rank], new[rank]]) if rank in new else self.spans[rank] for rank in ranks)
        return Deal(tuple(spans), (*self.bounds[:-1], self.length + count), ragged=True)


def joined(spans: Iterable[range]) -> Spans:
    """The fewest ranges that cover the same numbers, in order."""
    whole: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if whole and span.start <= whole[-1].stop:
            whole[-1] = range(whole[-1].start, max(whole[-1].stop, span.stop))
        else:
            whole.append(span)
    return tuple(whole)


def zigzag(length: int, ranks: int) -> Deal:
    """Each rank gets a chunk from the front and its mirror from the back. Shards differ by one token at most."""
    sizes = _even(length, ranks)
    chunks = _end_to_end([*(size // 2 for size in sizes), *(size - size // 2 for size in reversed(sizes))])
    return Deal(tuple(joined([chunks[rank], chunks[~rank]]) for rank in range(ranks)), (0, length), ragged=False)


def packed(bounds: Sequence[int], ranks: int) -> Deal:
    """Zigzag by work, since a token's work is its place in its document, and no longer its place in the sequence.

    A zigzag of each document would balance too, but would cut short ones into blocks too small to be fast. Here they
    stay whole, and long ones are cut into chunks of whichever size leaves the busiest rank the least to do.
    """
    largest = 1 << max(bounds[-1] // ranks, 1).bit_length() >> 1
    tries = (_balanced(bounds, ranks, max(largest >> halvings, 1)) for halvings in range(_CHUNK_SIZES))
    return Deal(min(tries, key=lambda each: each[0])[1], tuple(bounds), ragged=True)


def _balanced(bounds: Sequence[int], ranks: int, size: int) -> tuple[float, tuple[Spans, ...]]:
    """The busiest rank's work, and the spans. The densest chunk goes to the rank that lacks most work for its room."""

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
    room, loads, hands = _even(bounds[-1], ranks), [0.0] * ranks, [list[range]() for _ in range(ranks)]
    while chunks:
        work, start, stop, origin = heappop(chunks)
        taken = min(stop - start, max(room))
        rank = max((r for r in range(ranks) if room[r] >= taken), key=lambda r: (share - loads[r]) / room[r])
        if start + taken < stop:
            heappush(chunks, chunk(start + taken, stop, origin))
            work = chunk(start, start + taken, origin)[0]
        hands[rank].append(range(start, start + taken))
        room[rank], loads[rank] = room[rank] - taken, loads[rank] - work * taken
    return max(loads), tuple(map(joined, hands))


def _by_document(span: range, bounds: Sequence[int]) -> Iterator[tuple[int, range]]:
    start, document = span.start, bisect_right(bounds, span.start) - 1
    while start < span.stop:
        stop = min(span.stop, bounds[document + 1])
        yield document, range(start, stop)
        start, document = stop, document + 1


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _end_to_end(sizes: Iterable[int], first: int = 0) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=first))]
