"""Cutting a call's queries into stretches whose scores fit in a bounded memory, each within one document."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from sparsemesh.hf.sparse.documents import Documents, segments_in
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.sparse.operators import SCORES_AT_ONCE
from sparsemesh.sparse.problem import chunks

PLACES = "Tensor rows, Tensor starts, Tensor? segments"
"""In an operator's schema: the queries' `Places`, and `segments_of` their layout."""


class Stretch(NamedTuple):
    """Consecutive queries, and the rows that they can see."""

    own: tuple[slice, slice]
    """Their sequences, and their places in those."""
    origin: int
    """Where their document starts, or 0 in a padded batch."""
    end: int


def segments_of(layout: Layout) -> Tensor | None:
    """Those of packed documents."""
    return layout.segments if isinstance(layout, Documents) else None


def stretches(
    q: Tensor, tokens: int, segments: Tensor | None, bytes_each: int, most_unscored: int
) -> Iterator[Stretch]:
    """Those that see over `most_unscored` of the `tokens`, where a pair of a query and a token takes `bytes_each`."""
    batch, queries = q.shape[:2]
    runs = [(0, batch, 0, queries, 0, tokens - queries)] if segments is None else [
        (each.sequence, 1, each.first, each.size, each.origin, each.position) for each in segments_in(segments)
    ]  # fmt: skip
    for sequence, count, first, size, origin, position in runs:
        for some, part in chunks(q[:count, :size], bytes_each * (position + size), SCORES_AT_ONCE):
            if position + (stop := min(part.stop, size)) > most_unscored:
                sequences = slice(sequence + some.start, sequence + min(some.stop, count))
                yield Stretch((sequences, slice(first + part.start, first + stop)), origin, origin + position + stop)
