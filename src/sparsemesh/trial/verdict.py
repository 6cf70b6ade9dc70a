"""The answer of a trial, from its two runs."""

import math
from dataclasses import dataclass

from sparsemesh.trial.models import SAME_LOSS
from sparsemesh.trial.train import Run

DRIFT = 0.05
"""Training amplifies rounding, so the curves may part, on average, by this fraction of the first loss."""

ROUNDING = {"float32": (1e-3, 1e-2), "bfloat16": (1e-2, 0.3)}
"""What rounding may explain on a mesh: a fraction of the first loss, at any step, and one of a first gradient."""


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
    """As a fraction of stock's peak."""
    generate_speedup: float | None


def judge(stock: Run, ours: Run) -> Verdict | None:
    """Compare two runs, or return None if one did not finish."""
    if stock.failure or ours.failure:
        return None
    assert stock.tokens_per_second and ours.tokens_per_second and stock.peak_bytes and ours.peak_bytes  # noqa: PT018
    gaps = [abs(mine - theirs) for mine, theirs in zip(ours.losses, stock.losses, strict=True)]
    mean_gap, scale = sum(gaps) / len(gaps), stock.losses[0]
    theirs, mine = stock.generated_per_second, ours.generated_per_second
    return Verdict(
        same_loss=math.isfinite(mean_gap) and gaps[0] <= SAME_LOSS * scale and mean_gap <= DRIFT * scale,
        first_gap=gaps[0],
        mean_gap=mean_gap,
        largest_gap=max(gaps),
        speedup=ours.tokens_per_second / stock.tokens_per_second,
        memory_saved=1 - ours.peak_bytes / stock.peak_bytes,
        generate_speedup=mine / theirs if mine and theirs else None,
    )


@dataclass(frozen=True)
class Agreement:
    """A mesh against one device. Adam hides a gradient's scale from the losses, so the gradients are compared too."""

    follows: bool
    same_loss: bool
    largest_gap: float
    allowed_gap: float
    same_gradients: bool
    gradient_gap: float
    allowed_gradient_gap: float
    furthest: str
    """The parameter that has that gap."""


def _nan_is_largest(gap: float) -> float:
    return math.inf if math.isnan(gap) else gap


def judge_mesh(alone: Run, together: Run, gradient_gaps: dict[str, float], dtype: str) -> Agreement:
    """Compare two runs that have finished."""
    gaps = (abs(many - one) for one, many in zip(alone.losses, together.losses, strict=True))
    furthest = max(gradient_gaps, key=lambda name: _nan_is_largest(gradient_gaps[name]))
    gap, gradient_gap = max(gaps, key=_nan_is_largest), gradient_gaps[furthest]
    allowed, allowed_gradient = ROUNDING[dtype][0] * alone.losses[0], ROUNDING[dtype][1]
    same_loss, same_gradients = gap <= allowed, gradient_gap <= allowed_gradient
    return Agreement(
        same_loss and same_gradients, same_loss, gap, allowed, same_gradients, gradient_gap, allowed_gradient, furthest
    )
