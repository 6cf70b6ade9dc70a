"""One call of the selector, as every path takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_TOKENS = 2**30
"""The most tokens that a row can stand for, or list. Sums of two such numbers still fit in int32."""
MAX_ROWS = 2**26
"""At 16 thread blocks each, these fill half the largest grid."""
INFINITY_BITS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}
"""For each dtype of scores. Without its sign, a finite score's bits are less."""


class Request(NamedTuple):
    """Selecting from S sequences of T rows. The top k alone are pools of one token, which leave no tail."""

    scores: Tensor
    """`[S, T, n]`, with each row contiguous."""
    k: int
    pool: int = 1
    lengths: Tensor | None = None
    """`[S, T]`, int32 or int64."""
    first_pos: int | Tensor | None = None
    """A number, or `[S]` in int32 or int64. None writes no tail."""

    @property
    def rows(self) -> int:
        """S times T."""
        return self.scores.shape[0] * self.scores.shape[1]

    @property
    def least_width(self) -> int:
        """The slots that a row's tokens may fill."""
        return self.k * self.pool + (0 if self.first_pos is None else self.pool - 1)

    def new_out(self) -> Tensor:
        """Room for the result."""
        return self.scores.new_empty(*self.scores.shape[:2], self.least_width, dtype=torch.int32)
