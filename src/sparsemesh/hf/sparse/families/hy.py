"""What HY-V4 shares with its vision-language model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sparsemesh.hf.sparse.attention import LatentAttention, Queries


class GatedAttention(LatentAttention):
    """It has sinks and a gate for each channel of the output, and hands its selection to the next layer."""

    hands_on = True

    def queries(self: Any, hidden: Tensor, named: Mapping[str, Any]) -> Queries:
        """With the gate."""
        gate = self.gate_proj(hidden).unflatten(2, (-1, self.v_head_dim))
        return super().queries(hidden, named)._replace(gate=gate)
