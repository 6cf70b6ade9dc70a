"""Cutting a pass and its update into stretches, in each of which time and memory grow linearly with the layers.

0. Forward, and backward through the last two layers. The activations peak here.
1. Backward through the other layers. The gradients peak here, or in the next.
2. The rest of backward.
3. The update.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sparsemesh.hf.parallel.sharding import decoder_layers
from sparsemesh.sim.compute.shapes import tensors_in
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.result import Op, overlap_of
from sparsemesh.sim.timeline import Moment


class Figures(NamedTuple):
    """Each has an entry for each stretch."""

    seconds: NDArray[np.float64]
    compute: NDArray[np.float64]
    exposed: NDArray[np.float64]
    host: NDArray[np.float64]
    """By how much the host's clock moves on, which may run ahead of the device's."""
    peak: NDArray[np.float64]


class _Mark(NamedTuple):
    device: Moment
    host: Moment
    peak: int


class Stretches:
    """Made on a simulated rank, whose streams are idle, as the first stretch begins."""

    def __init__(self, model: Any) -> None:
        self._marks: list[_Mark] = []
        self.resting = torch.cuda.memory_allocated()
        layers = decoder_layers(model)
        layers[-3:][0].register_forward_hook(lambda layer, args, output: self._watch(output))
        model.get_input_embeddings().register_forward_hook(lambda module, args, output: self._watch(output))
        self.mark()

    def _watch(self, output: Any) -> None:
        tensors_in(output)[0].register_hook(self.mark)

    def mark(self, *_: object) -> None:
        """End a stretch, and begin the next."""
        (rank := this_rank()).wait_for_host()
        self._marks.append(_Mark(rank.stream.tail, rank.host.tail, torch.cuda.max_memory_allocated()))
        torch.cuda.reset_peak_memory_stats()

    @property
    def began(self) -> float:
        """When the first did. This and `figures` are known once the run is over."""
        return self._marks[0].device.seconds

    def figures(self, ops: list[Op]) -> Figures:
        """From the run's op log."""
        rows = []
        for first, last in pairwise(self._marks):
            begin, end = first.device.seconds, last.device.seconds
            host = last.host.seconds - first.host.seconds
            rows.append([end - begin, *busy_between(ops, begin, end), host, last.peak])
        return Figures(*np.array(rows).T)


def busy_between(ops: list[Op], begin: float, end: float) -> tuple[float, float]:
    """Rank 0's seconds of computing, and those of communicating, or waiting to, with nothing computed."""
    own = (op for op in ops if op.rank == 0 and op.posted < end and op.end > begin)
    overlap = overlap_of([
        op._replace(posted=max(op.posted, begin), start=min(max(op.start, begin), end), end=min(op.end, end))
        for op in own
    ])  # fmt: skip
    return overlap.compute, overlap.exposed + overlap.waiting
