"""Raising a failure before `backward` returns, so that no optimizer gets its gradients.

The host waits twice in a `backward`, however many layers it has, and each time for an event with kernels queued behind
it. The first wait tells of every forward. It comes before any expert's gradient is handed on, so ranks of other groups,
which wait for that in their reduction, reach no optimizer either. The second, at the very end, tells of every backward.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sparsemesh.core.autograd_state import NO_BACKWARD, at_end_of_backward, running_backward
from sparsemesh.moe.parallel.symmetric.pool import Pool


class Milestones(NamedTuple):
    """Events of one layer's backward."""

    met: Any
    """All ranks have come to it, or the alarm says why not."""
    settled: Any
    """Nothing can spoil its results any more, or the alarm says what did."""


class Watch:
    """Over one rank's backwards."""

    def __init__(self) -> None:
        self._backward = NO_BACKWARD
        self._settled: Any = None

    def launched(self, pool: Pool, milestones: Milestones, on_success: Callable[[], None]) -> None:
        """Call this once a layer's whole backward is queued."""

        def conclude() -> None:
            pool.check_at(self._settled)
            on_success()

        self._settled = milestones.settled
        if (running := running_backward()) == NO_BACKWARD:
            conclude()
        elif running != self._backward:
            self._backward = running
            pool.check_at(milestones.met)
            at_end_of_backward(conclude)
