"""One block, as the code that computes it is given it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from sparsemesh.ring.blocks import OPEN

LEAST_PLANNED = 128
"""Fewer rows or keys are not worth a plan of cuDNN's."""


class Problem(NamedTuple):
    """The tensors are `[batch, rows, heads, width]`. `Block` explains the fields between them and `scale`."""

    q: Tensor
    k: Tensor
    v: Tensor
    left: int
    right: int
    bounds: Sequence[int]
    recurs: bool
    scale: float

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        """The three tensors."""
        return self.q, self.k, self.v

    def pieces(self) -> list[tuple[range, range]]:
        """The rows and the keys of each document."""
        squares = [(range(*ends), range(*ends)) for ends in pairwise(self.bounds)]
        return squares or [(range(self.q.shape[1]), range(self.k.shape[1]))]

    @property
    def suits_cudnn(self) -> bool:
        """By its mask and its shape. cuDNN's op has no window, and its causal diagonal starts at the first key."""
        rows, keys, widths = self.q.shape[1], self.k.shape[1], (self.k.shape[3], self.v.shape[3])
        has_mask = self.left == OPEN and not self.bounds and (self.right == OPEN or (self.right == 0 and rows == keys))
        # Its backward takes few widths above 128.
        has_widths = all(width % 8 == 0 and width <= 128 for width in widths) or widths in ((192, 128), (256, 256))
        return self.recurs and min(rows, keys) >= LEAST_PLANNED and has_mask and has_widths
