"""The steps that a backend gives, and that `passes` strings together."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sparsemesh.moe.problem import Chunk, Gathered, Routing
from sparsemesh.moe.weights import Experts

Rows = Tensor | Gathered
"""An operand in expert order."""
COUNTERS = 8
"""At least the steps of a pass, each of which may count the tiles that it has claimed."""


class Backend(ABC):
    """One pass's arithmetic. Each step fills one chunk's rows of the caller's buffers, and skips any that is None.

    A backend may queue its steps until `finish`. It then holds their tensors itself, so the caller drops each early.

    A step's `low [R, padded rank]` is its input after `shrink`, if its matrix has LoRA. The step adds `low` times the
    other factor to its sums, before it rounds them.

    With `experts.fp8`, these are packed rows: what `gather` gives, forward's `hidden`, and `grad_pre`. A step rounds
    a value to the dtype that is computed in before it packs it, so it changes no bit where the packing happens.
    """

    zeros: Tensor | None = None
    """int32 `[COUNTERS]`, if the caller has some to spare a launch. A backend may count in them."""

    def __init__(self, experts: Experts[Tensor], routing: Routing, chunk: Chunk) -> None:
        self.experts, self.routing, self.chunk = experts, routing, chunk

    def forward_at_once(self, x: Tensor, indices: Tensor, weights: Tensor, kept: Tensor | None) -> Tensor | None:
        """What `passes.sorted_forward` gives, bit for bit, if there are kernels that join its steps for this call."""
        return None

    @abstractmethod
    def sort(self, indices: Tensor) -> None:
        """Fill `routing` from `indices [T, K]`."""

    def gather(self, tokens: Tensor, *, copy: bool = True, weights: Tensor | None = None) -> Rows:
        """`tokens [T, C]` in expert order, times `weights [T, K]` if given. Without `copy`, a copy would not pay.

        With `experts.fp8` it packs them, unless a transport has.
        """
        return Gathered(tokens, self.routing.slot_of_row, self.routing.row_of_slot.shape[1])

    def lay_out_factors(self, dtype: torch.dtype, backward: bool) -> None:  # noqa: B027
        """Before a pass with LoRA: replace the factors in `experts` with whatever the other steps read best."""

    @abstractmethod
    def shrink(self, rows: Rows, factor: Tensor, scale: float, low: Tensor) -> None:
        """Fill `low` with `scale * rows @ factor.mT`, and zeros past the rank. `factor` is `[E, r, C]`."""

    @abstractmethod
    def up(self, x: Rows, low: Tensor | None, pre: Tensor | None, hidden: Tensor) -> None:
        """Fill `pre [R, 2I]` with x through `gate_up`, and `hidden [R, I]` with its activation."""

    @abstractmethod
    def down(self, hidden: Tensor, low: Tensor | None, out: Tensor) -> None:
        """Fill `out [R, H]` with `hidden` through `down`. Afterwards `hidden` may hold anything."""

    @abstractmethod
    def combine(self, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
        """Fill `out [T, H]` with the sum of each token's `rows`, times `weights [T, K]` if given."""

    @abstractmethod
    def activation_backward(
        self, upstream: Rows, low: Tensor | None, pre: Tensor, weights: Tensor,
        grad_pre: Tensor | None, hidden: Tensor | None, grad_weights: Tensor | None,
    ) -> None:  # fmt: skip
        """Back through `down` and the activation, from the output gradient.

        `hidden [R, I]` gets the activation again, times the routing weight unless `weights_upstream`. `grad_weights`
        gets the routing weights' gradient: by slot as `[T, K]`, or as `[R]` for the chunk's rows.
        """

    @abstractmethod
    def input_gradient(self, grad_pre: Tensor, low: Tensor | None, out: Tensor) -> None:
        """Fill `out [R, H]` with `grad_pre [R, 2I]` times `gate_up`."""

    @abstractmethod
    def weight_gradient(self, left: Rows, right: Rows, out: Tensor) -> None:
        """Fill `out [E, M, N]` with `left.T @ right` over each expert's rows. One of the two comes from `gather`."""

    @abstractmethod
    def factor_gradient(self, low: Tensor, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        """Fill `out [E, r, C]` with `low.T @ rows` over each expert's rows, each times `weights [T, K]` if given."""

    @abstractmethod
    def bias_gradient(self, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        """Fill `out [E, C]` with the sum of each expert's `rows`, times `weights [T, K]` if given."""

    def finish(self) -> None:  # noqa: B027
        """Launch whatever is queued."""
