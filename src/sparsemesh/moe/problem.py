"""What passes between the autograd layer and the paths that do the arithmetic."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.moe.activation import Activation

Function = tuple[str, float | None, float | None, bool]
"""The activation's kind, limit and alpha, and whether gate and up are interleaved."""


class Experts(NamedTuple):
    """The experts' parameters, and the function between them."""

    gate_up: Tensor
    """`[E, 2I, H]`; `[E, I, H]` if ungated, or if it is the gate of a pair."""
    up: Tensor | None
    """`[E, I, H]`, the second of a `(gate, up)` pair."""
    down: Tensor
    """`[E, H, I]`."""
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Activation
    interleaved: bool

    @property
    def pre_width(self) -> int:
        """Columns of the pre-activation: 2I, or I if ungated."""
        return self.down.shape[2] * (2 if self.activation.gated else 1)

    @property
    def parameters(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None]:
        """The tensors, in the order in which operators take them."""
        return self.gate_up, self.up, self.down, self.gate_up_bias, self.down_bias

    @property
    def function(self) -> Function:
        """The rest, as an operator can take it."""
        return self.activation.kind, self.activation.limit, self.activation.alpha, self.interleaved

    @property
    def first_matrices(self) -> tuple[Tensor, ...]:
        """`gate_up`, or the pair."""
        return (self.gate_up,) if self.up is None else (self.gate_up, self.up)

    def halves(self, both: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Split dimension 1 into views of gate and up. Interleaved and ungated tensors stay whole, as the first."""
        if both is None or self.interleaved or not self.activation.gated:
            return both, None
        gate, up = both.chunk(2, dim=1)
        return gate, up


class Routing(NamedTuple):
    """Slots sorted by expert, stably. Slot `t*K + k` is token t's k-th choice; a row is a place in the sorted order.

    All three are int32. Rows from `offsets[E]` on belong to no expert, and hold no defined value in any buffer.
    """

    offsets: Tensor
    """`[E + 1]`: expert e owns rows `offsets[e]` up to `offsets[e + 1]`."""
    slot_of_row: Tensor
    """`[T*K]`."""
    row_of_slot: Tensor
    """`[T, K]`, with -1 for "no expert"."""


class Wave(NamedTuple):
    """One of several parts of every expert's rows, which are computed one after another.

    Its `Routing` is sorted by expert and then by wave, so `offsets` has `E * of + 1` entries.
    """

    number: int
    of: int


WHOLE = Wave(0, 1)


class Gradients(NamedTuple):
    """The buffers that a backward pass fills completely. None stands for a gradient that nobody needs."""

    x: Tensor | None
    weights: Tensor | None
    gate_up: Tensor | None
    up: Tensor | None
    down: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    @property
    def need_pre(self) -> bool:
        """Whether any of them lies behind the pre-activation."""
        return any(grad is not None for grad in (self.x, self.gate_up, self.up, self.gate_up_bias))


def weights_upstream(dtype: torch.dtype) -> bool:
    """Whether, for `down`'s gradient, the routing weight multiplies the output gradient instead of the activation.

    The activation is at hand in an epilogue, so weighting it is free. In float16 that product can underflow, and loss
    scaling lifts only the output gradient.
    """
    return dtype == torch.float16


def is_flipped(matrices: Tensor | None) -> bool:
    """Whether `[E, rows, columns]` is a transposed view."""
    return matrices is not None and matrices.stride(2) != 1 and matrices.stride(1) == 1


def new_gradient(of: Tensor) -> Tensor:
    """A matrix's gradient lies as the matrix does, so that autograd adopts it without a copy."""
    return of.new_empty(of.mT.shape).mT if of.dim() == 3 and is_flipped(of) else of.new_empty(of.shape)
