"""Which rank holds which tokens. This is arithmetic on the host, and every rank gets the same answer."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

Spans = tuple[range, ...]

PAGE = 256
"""Tokens that are added a few at a time stay on one rank until it is so far ahead, so that its spans stay few."""


class Segment(NamedTuple):
    """Consecutive tokens of one document, on one rank."""

    document: int
    tokens: range
    offset: int
    """A token's row in the shard, less its place in the sequence."""


class Partition(NamedTuple):
    """The whole sequence."""

    spans: tuple[Spans, ...]
    """Each rank's tokens. A shard holds them in the order of the sequence."""
    bounds: tuple[int, ...]
    """Where each document starts, and where the last one ends."""
    ragged: bool
    """Whether the next partition is likely to have other shapes."""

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

    def segments(self, spans: Spans) -> list[Segment]:
        """A shard's spans, cut where documents end."""
        segments, row = [], 0
        for span in spans:
            segments += [
                Segment(document, tokens, row - span.start) for document, tokens in _by_document(span, self.bounds)
            ]
            row += len(span)
        return segments

    def extended(self, count: int) -> "Partition":
        """With more tokens in the last document. No earlier token moves."""
        held, ranks = [sum(map(len, spans)) for spans in self.spans], range(len(self.spans))
        emptiest = sorted(ranks, key=held.__getitem__)
        if count >= PAGE:
            counts = dict(zip(emptiest, even_split(count, len(ranks)), strict=True))
        else:
            last = next(rank for rank in ranks if self.spans[rank] and self.spans[rank][-1].stop == self.length)
            counts = {last if held[last] - min(held) < PAGE else emptiest[0]: count}
        new = dict(zip(counts, _end_to_end(counts.values(), self.length), strict=True))
        spans = (joined([*self.spans[rank], new[rank]]) if rank in new else self.spans[rank] for rank in ranks)
        return Partition(tuple(spans), (*self.bounds[:-1], self.length + count), ragged=True)


def joined(spans: Iterable[range]) -> Spans:
    """The fewest ranges that cover the same numbers, in order."""
    whole: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if whole and span.start <= whole[-1].stop:
            whole[-1] = range(whole[-1].start, max(whole[-1].stop, span.stop))
        else:
            whole.append(span)
    return tuple(whole)


def zigzag(length: int, ranks: int) -> Partition:
    """Each rank gets a chunk from the front and its mirror from the back. Shards differ by one token at most."""
    sizes = even_split(length, ranks)
    chunks = _end_to_end([*(size // 2 for size in sizes), *(size - size // 2 for size in reversed(sizes))])
    return Partition(tuple(joined([chunks[rank], chunks[~rank]]) for rank in range(ranks)), (0, length), ragged=False)


def _by_document(span: range, bounds: Sequence[int]) -> Iterator[tuple[int, range]]:
    start, document = span.start, bisect_right(bounds, span.start) - 1
    while start < span.stop:
        stop = min(span.stop, bounds[document + 1])
        yield document, range(start, stop)
        start, document = stop, document + 1


def even_split(total: int, parts: int) -> list[int]:
    """They differ by one at most."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def _end_to_end(sizes: Iterable[int], first: int = 0) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=first))]
