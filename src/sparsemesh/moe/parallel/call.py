"""All that a transport is told about one call, beside its tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparsemesh.moe.problem import Function


class Needed(NamedTuple):
    """The gradients that backward will be asked for."""

    x: bool
    weights: bool
    gate_up: bool
    up: bool
    down: bool
    gate_up_bias: bool
    down_bias: bool

    @property
    def tokens(self) -> bool:
        """Whether forward has to keep the tokens that it receives."""
        return self.gate_up or self.up


class Call(NamedTuple):
    """Plain values, which a torch operator can take one by one."""

    function: Function
    forward_config: Sequence[int]
    backward_config: Sequence[int]
    dtype: torch.dtype
    """To compute and to send in."""
    x_dtype: torch.dtype
    weights_dtype: torch.dtype
    needed: Needed
    divisor: int
    """Of the parameters' gradients."""
