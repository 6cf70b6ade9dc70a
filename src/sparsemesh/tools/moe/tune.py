"""The MoE layer as the tuner sees it: one job for each layer and pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from sparsemesh.core.devices import gpu_of
from sparsemesh.moe.configs import ROUTINGS, MoEShape
from sparsemesh.tools.moe.cases import MATRICES, Layer
from sparsemesh.tools.moe.layers import check_tunable
from sparsemesh.tools.moe.probe import MoEProbe, Problem
from sparsemesh.tools.tune.sweep import Sweep

# The check's float64 reference holds the busy experts only: as many as have this many parameters, within limits.
_CHECKED_PARAMETERS, _FEWEST_BUSY, _MOST_BUSY = 2**27, 2, 12
CHECKED_ROWS = 6000
"""Enough that persistent programs take several turns, and that chance hardly decides the accuracy rule."""


@dataclass(frozen=True)
class MoEJob:
    """One pass of one layer, at several token counts. Quantized matrices, and those beside LoRA, are frozen."""

    layer: Layer
    backward: bool
    tokens: tuple[int, ...]
    checked_rows: int = CHECKED_ROWS
    group_size: int = 1
    """Above 1, `layer` has one rank's experts, and gets as many rows as that rank's tokens have slots."""

    def __str__(self) -> str:
        return f"{self.layer}, as one of {self.group_size} ranks, timed alone" if self.multi_rank else str(self.layer)

    @property
    def multi_rank(self) -> bool:
        """Whether its rows are for an `ExpertParallel`."""
        return self.group_size > 1

    @property
    def is_frozen(self) -> bool:
        """Whether the matrices and the biases take no gradient."""
        return any(self.layer.ranks) or bool(self.layer.format)

    def in_group(self, size: int) -> Self:
        """The job of one of `size` ranks that share this one's layer."""
        if self.layer.experts % size:
            raise ValueError(f"--group-size must divide the layer's experts, but it is {size} for {self.layer}")
        return replace(self, layer=replace(self.layer, experts=self.layer.experts // size), group_size=size)

    @property
    def probe(self) -> MoEProbe:
        """The token count is no part of a binary, so one ragged problem checks what all the shapes run."""
        layer = self.layer
        busy = max(_CHECKED_PARAMETERS // (3 * layer.model_width * layer.expert_width), _FEWEST_BUSY)
        tokens = self.checked_rows // layer.top_k | 1
        return MoEProbe(Problem(layer, tokens, min(busy, _MOST_BUSY, layer.experts), self.is_frozen), self.backward)

    @property
    def shapes(self) -> list[MoEShape]:
        """One for each token count."""
        return [self.layer.shape(tokens)._replace(frozen_rank=max(self.layer.ranks)) for tokens in self.tokens]

    def launches(self, shape: MoEShape, device: torch.device) -> dict[str, list[Callable[[Any], object]]]:
        """The pass under even and under skewed routing. It is long enough to time alone."""
        layer, tokens = self.layer, shape.rows // self.layer.top_k
        # A rank's rows come from many more tokens than K each, so any number of them may have the same expert.
        router, draws = (replace(layer, top_k=1), shape.rows) if self.multi_rank else (layer, tokens)
        routings = {kind: router.route(draws, skew, device).view(tokens, -1) for kind, skew in ROUTINGS.items()}
        case = layer.case(layer.parameters(device), routings["even"])
        frozen = MATRICES if self.is_frozen else ()
        passes = {
            kind: replace(case, indices=indices).bare_pass(self.backward, gpu_of(device), frozen=frozen)
            for kind, indices in routings.items()
        }
        return {kind: [partial(_on_a_rank, each) if self.multi_rank else each] for kind, each in passes.items()}


def _on_a_rank(launch: Callable[[Any], object], config: Any) -> object:
    """A rank's rows come sorted, so it never takes the skinny kernels."""
    hopper = config.hopper and replace(config.hopper, rows=max(config.hopper.rows, 16))
    return launch(config if hopper == config.hopper else replace(config, hopper=hopper))


def moe_jobs(layers: Sequence[Layer], group_sizes: Sequence[int], sweep: Sweep, ranks: Sequence[int]) -> list[MoEJob]:
    """Each pass of each layer, for one rank of a group of each size.

    With `ranks`, backward is that of LoRA at each of them. Forward takes the same config with LoRA as without,
    and so do quantized experts in both passes.
    """
    for layer in layers:
        check_tunable(layer, sweep.tokens)
    whole = [
        MoEJob(replace(layer, ranks=(rank, rank)), backward, sweep.tokens)
        for layer in dict.fromkeys(layers)
        for backward in sweep.backward
        for rank in dict.fromkeys(ranks if backward and ranks and not layer.format else [0])
    ]
    jobs = [job.in_group(size) for size in dict.fromkeys(group_sizes) for job in whole]
    if sweep.interpreted:
        return [replace(job, layer=replace(job.layer, dtype=sweep.dtype), checked_rows=64) for job in jobs]
    return jobs
