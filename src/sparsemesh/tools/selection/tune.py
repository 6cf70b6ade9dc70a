"""The selector as the tuner sees it: one job for each k and length of row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sparsemesh.selection.configs import SelectShape, bucket_of
from sparsemesh.selection.problem import Request
from sparsemesh.tools.selection.probe import SelectProbe
from sparsemesh.tools.selection.timing import copies_of, select_with

MOST_SCORES = 2**28
"""In one call that is tuned. By then the GPU has long been full, and the nearest row stands for larger ones."""
_CHECKED_ROWS, _CHECKED_SCORES = 3, 2**24


@dataclass(frozen=True)
class SelectJob:
    """Choosing `k` of `scores`, for several counts of tokens. Each token is a row."""

    k: int
    scores: int
    tokens: tuple[int, ...]
    multi_rank: bool = False

    def __str__(self) -> str:
        return f"k={self.k} of {self.scores}"

    @property
    def probe(self) -> SelectProbe:
        """A few rows of the job's length, up to a limit, reach the kernels that many would."""
        return SelectProbe(SelectShape(_CHECKED_ROWS, min(self.scores, _CHECKED_SCORES), self.k), pool=1)

    @property
    def shapes(self) -> list[SelectShape]:
        """One for each token count."""
        return [SelectShape(rows, self.scores, self.k) for rows in self.tokens]

    def launches(self, shape: SelectShape, device: torch.device) -> dict[str, list[Callable[[Any], object]]]:
        """On the usual scores, and on those whose winners are all in one block."""
        return {
            kind: [partial(select_with, Request(scores[None], self.k)) for scores in copies_of(kind, shape, device)]
            for kind in ("levels", "tied")
        }


def select_jobs(ks: Sequence[int], lengths: Sequence[int], tokens: Sequence[int]) -> list[SelectJob]:
    """Every k of every length, at the token counts that keep a call within `MOST_SCORES`."""
    lengths = list(dict.fromkeys(map(bucket_of, lengths)))
    if min(tokens) * max(lengths) > MOST_SCORES:
        raise ValueError(f"{min(tokens)} rows of {max(lengths)} are over 2**28 scores; lower --scores or --tokens")
    if wrong := [k for k in ks if not 0 < k <= max(lengths)]:
        raise ValueError(f"--select must be from 1 to the largest of --scores, {max(lengths)}; got {wrong[0]}")
    return [
        SelectJob(k, length, tuple(rows for rows in tokens if rows * max(length, k) <= MOST_SCORES))
        for k in dict.fromkeys(ks)
        for length in lengths
    ]
