"""Timing the selector's configs, for the benchmark, the gate and the tuner.

One call is shorter than the launch of a graph, so a graph holds many. Each reads its own copy of the scores, which is
therefore not in L2.
"""

from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import gpu_of
from sparsemesh.selection.configs import SelectConfig, SelectShape
from sparsemesh.selection.menu import ONE_BLOCK, SELECT
from sparsemesh.selection.problem import Request
from sparsemesh.tools.bench.timing import flush_buffer, in_graph, run_each, take_turns, time_calls
from sparsemesh.tools.selection.planes import plane
from sparsemesh.tools.selection.probe import SelectProbe

MOST_OVER_ONE_BLOCK = 1.05
_MOST_COPIES, _COPIED_SCORES = 32, 2**26


def copies_of(name: str, shape: SelectShape, device: torch.device) -> list[Tensor]:
    """A plane, once for each of the calls that are timed as one."""
    calls = min(_COPIED_SCORES // (shape.rows * shape.scores), _MOST_COPIES) if device.type == "cuda" else 1
    scores = plane(name, *shape, device)
    return [scores, *(scores.clone() for _ in range(calls - 1))]


def select_with(request: Request, config: SelectConfig) -> Tensor:
    """Select with this config, whatever is set or tuned."""
    from sparsemesh.selection import dispatch

    out = request.new_out()
    dispatch.select(request, out, config, gpu_of(request.scores.device))
    return out


class Duel(NamedTuple):
    """The config that a problem gets, against the one-block kernel."""

    problem: str
    config: str | None
    microseconds: float
    one_block_microseconds: float
    tuned: bool
    """Whether the config is from a row that was measured on this model of GPU."""

    @property
    def lost(self) -> bool:
        """Whether a table's choice is the slower, by more than noise."""
        return self.tuned and self.microseconds > MOST_OVER_ONE_BLOCK * self.one_block_microseconds


def duel(probe: SelectProbe, rounds: int, device: torch.device) -> Duel | None:
    """The medians of `rounds` turns each. None if the one-block kernel is what runs."""
    gpu, flush = gpu_of(device), flush_buffer(device)
    calls = [partial(select_with, probe.request(scores)) for scores in copies_of("causal", probe.shape, device)]
    SELECT.run(partial(run_each, calls), probe.shape, gpu)  # A choice that does not fit gives way here.
    choice = SELECT.choose(probe.shape, gpu)
    if choice.name == ONE_BLOCK:
        return None
    configs = {"chosen": choice.config, ONE_BLOCK: SELECT.configs[ONE_BLOCK]}
    works = {name: in_graph(partial(run_each, calls, config), device) for name, config in configs.items()}
    times = take_turns({name: partial(time_calls, work, 1, flush) for name, work in works.items()}, rounds)
    chosen, one_block = (1e3 * median(found) / len(calls) for found in times.values())
    tuned = choice.row is not None and choice.row["machine"]["card"] == gpu.name
    return Duel(str(probe), choice.name, chosen, one_block, tuned)
