"""The answer of a trial, from its two runs."""

import math
from dataclasses import dataclass

from sparsemesh.trial.models import SAME_LOSS
from sparsemesh.trial.train import Run

DRIFT = 0.05
"""Training amplifies rounding, so the curves part a little. A mean gap above this share of the first loss is more."""


@dataclass(frozen=True)
class Verdict:
    """Ours against stock."""

    same_loss: bool
    first_gap: float
    """The difference of the first losses, which come from the same weights."""
    mean_gap: float
    largest_gap: float
    speedup: float
    memory_saved: float
    """As a share of stock's peak."""


def judge(stock: Run, ours: Run) -> Verdict | None:
    """Compare two runs, or return None if one did not finish."""
    if stock.failure or ours.failure:
        return None
    assert stock.tokens_per_second and ours.tokens_per_second and stock.peak_bytes and ours.peak_bytes  # noqa: PT018
    gaps = [abs(mine - theirs) for mine, theirs in zip(ours.losses, stock.losses, strict=True)]
    mean_gap, scale = sum(gaps) / len(gaps), stock.losses[0]
    return Verdict(
        same_loss=math.isfinite(mean_gap) and gaps[0] <= SAME_LOSS * scale and mean_gap <= DRIFT * scale,
        first_gap=gaps[0],
        mean_gap=mean_gap,
        largest_gap=max(gaps),
        speedup=ours.tokens_per_second / stock.tokens_per_second,
        memory_saved=1 - ours.peak_bytes / stock.peak_bytes,
    )
