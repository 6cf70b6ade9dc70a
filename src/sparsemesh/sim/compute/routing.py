"""The routing that a run without values assumes."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from sparsemesh.moe.configs import ROUTINGS

Routing = str | Sequence[float]


class Assumption:
    """Each token takes the K best of its random logits, to which each expert adds its popularity."""

    def __init__(self, routing: Routing) -> None:
        if not isinstance(routing, str) and hasattr(routing, "tolist"):
            routing = routing.tolist()
        is_named = isinstance(routing, str) and routing in ROUTINGS
        is_list = isinstance(routing, list | tuple) and all(
            isinstance(n, Real) and 0 <= float(n) < math.inf for n in routing
        )
        if not (is_named or (is_list and any(routing))):
            raise ValueError(
                f"routing must be 'even', 'skewed', or each expert's weight as in [3, 1, 1, 1]; got {routing!r:.80}"
            )
        self._routing = routing
        self._drawn: dict[tuple[int, int, int, int], Tensor] = {}

    def describe(self, experts: int) -> str:
        """What `draw` does for this many experts."""
        if isinstance(self._routing, str):
            return f"{self._routing} routing"
        if len(self._routing) == experts:
            return "routing by the given weights"
        return f"even routing, since {len(self._routing)} weights were given and there are {experts} to choose from"

    def check_used(self) -> None:
        """After a run. A model may also take the best of other things than its experts, so no one draw can tell."""
        counts = sorted({experts for _, experts, _, _ in self._drawn})
        if counts and not isinstance(self._routing, str) and len(self._routing) not in counts:
            raise ValueError(
                f"routing has {len(self._routing)} weights, and the program chose among "
                f"{' or '.join(map(str, counts))}; give a weight for each expert"
            )

    def draw(self, tokens: int, experts: int, top_k: int, rank: int) -> Tensor:
        """`[tokens, top_k]` distinct experts. All ranks agree on who is popular, and each has tokens of its own."""
        key = (tokens, experts, top_k, rank)
        if key not in self._drawn:
            generator = torch.Generator().manual_seed(rank + 1)
            self._drawn[key] = self._logits(tokens, experts, generator).topk(top_k).indices
        return self._drawn[key].clone()

    def _logits(self, tokens: int, experts: int, generator: torch.Generator) -> Tensor:
        if isinstance(self._routing, str) or len(self._routing) != experts:
            spread = ROUTINGS[self._routing] if isinstance(self._routing, str) else 0
            popularity = torch.randn(experts, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
            return spread * popularity + torch.randn(tokens, experts, generator=generator, dtype=torch.float32)
        # The largest of weight / exponential is each expert's with a chance in proportion to its weight.
        waits = torch.empty(tokens, experts, dtype=torch.float32).exponential_(generator=generator)
        return torch.tensor(self._routing, dtype=torch.float32) / waits
