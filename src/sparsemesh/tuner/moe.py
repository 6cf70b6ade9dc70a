"""The MoE layer as the tuner sees it: one job for each layer and pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparsemesh.card import card_of
from sparsemesh.checks.moe_cases import Layer
from sparsemesh.checks.moe_probe import MoEProbe, Problem
from sparsemesh.moe.configs import ROUTINGS, MoEShape

# The check's float64 reference holds the busy experts only: as many as have this many parameters, within limits.
_CHECKED_PARAMETERS, _FEWEST_BUSY, _MOST_BUSY = 2**27, 2, 12
CHECKED_ROWS = 6000
"""Enough that persistent programs take several turns, and that chance hardly decides the accuracy rule."""


@dataclass(frozen=True)
class MoEJob:
    """One pass of one layer, at several token counts."""

    layer: Layer
    backward: bool
    tokens: tuple[int, ...]
    checked_rows: int = CHECKED_ROWS
    multi_rank: bool = False

    def __str__(self) -> str:
        return str(self.layer)

    @property
    def probe(self) -> MoEProbe:
        """The token count is no part of a binary, so one ragged problem checks what all the shapes run."""
        layer = self.layer
        busy = max(_CHECKED_PARAMETERS // (3 * layer.model_width * layer.expert_width), _FEWEST_BUSY)
        tokens = self.checked_rows // layer.top_k | 1
        return MoEProbe(Problem(layer, tokens, min(busy, _MOST_BUSY, layer.experts)), self.backward)

    @property
    def shapes(self) -> list[MoEShape]:
        """One for each token count."""
        return [self.layer.shape(tokens) for tokens in self.tokens]

    def calls(self, shape: MoEShape, device: torch.device) -> int:
        """A pass is long enough to time alone."""
        return 1

    def launches(self, shape: MoEShape, device: torch.device) -> dict[str, Callable[[Any], object]]:
        """The pass under even and under skewed routing."""
        layer, tokens = self.layer, shape.rows // self.layer.top_k
        routings = {kind: layer.route(tokens, skew, device) for kind, skew in ROUTINGS.items()}
        case = layer.case(layer.parameters(device), routings["even"])
        return {
            kind: replace(case, indices=indices).bare_pass(self.backward, card_of(device))
            for kind, indices in routings.items()
        }
