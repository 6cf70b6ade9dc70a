"""One MoE problem, cut among the ranks of an expert-parallel group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

import torch

from sparsemesh.moe.configs import SKEW
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.moe.cases import BY_TOKEN, Case, Layer


class Spread(NamedTuple):
    """A problem as one device would get it, and how many of its tokens each rank has."""

    whole: Case
    tokens: tuple[int, ...]

    def _tokens_of(self, rank: int) -> slice:
        return slice(*list(accumulate(self.tokens, initial=0))[rank : rank + 2])

    def cut(self, tensors: Tensors, rank: int) -> Tensors:
        """One rank's part of the inputs, or of the results."""
        own, ranks = self._tokens_of(rank), len(self.tokens)
        return {name: each[own] if name in BY_TOKEN else each.chunk(ranks)[rank] for name, each in tensors.items()}

    def share(self, rank: int) -> Case:
        """The call that one rank makes."""
        own, whole = self._tokens_of(rank), self.whole
        count = whole.arguments()[2].sizes[0] // len(self.tokens)
        packed = {name: each[rank * count : (rank + 1) * count] for name, each in whole.quantized.items()}
        return Case(self.cut(whole.tensors, rank), whole.indices[own], whole.upstream[own], whole.options, packed)


def joined(results: Sequence[Tensors]) -> Tensors:
    """All ranks' results, as one device would give them."""
    return {name: torch.cat([own[name] for own in results]) for name in results[0]}


@dataclass(frozen=True)
class Scenario:
    """A way for tokens to fall on a group of any size."""

    layer: Layer
    """With one rank's experts."""
    most_tokens: int
    is_ragged: bool = False
    """Whether rank 1 has no tokens, and the others different numbers. Some slots then have no expert."""
    hosts: Literal["all", "the last", "all but the first"] = "all"
    """The ranks whose experts are chosen."""
    skew: float = SKEW

    def __str__(self) -> str:
        tokens = f"{'up to ' if self.is_ragged else ''}{self.most_tokens} tokens"
        return f"on each rank {tokens} and {self.layer}, routed to {self.hosts} of them"

    def spread(self, ranks: int, device: torch.device, seed: int = 0) -> Spread:
        """The same on every rank that asks."""
        most, count, top_k = self.most_tokens, self.layer.experts, self.layer.top_k
        tokens = tuple((rank != 1) * most // (1 + rank % 3) if self.is_ragged else most for rank in range(ranks))
        layer = replace(self.layer, experts=count * ranks)
        idle = count * {"all": 0, "the last": ranks - 1, "all but the first": min(ranks - 1, 1)}[self.hosts]
        busy = replace(layer, experts=layer.experts - idle)
        if top_k <= busy.experts:
            indices = idle + busy.route(sum(tokens), self.skew, device, seed)
        else:  # An expert that is chosen twice counts twice.
            indices = idle + replace(busy, top_k=1).route(sum(tokens) * top_k, self.skew, device, seed).view(-1, top_k)
        if self.is_ragged:
            indices[::7, 0], indices[3::11, -1], indices[5::13] = -1, layer.experts, -1
        return Spread(layer.case(layer.parameters(device, seed), indices, seed), tokens)
