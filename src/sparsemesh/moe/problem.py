"""What passes between autograd, the passes and the backends, beside the experts' parameters."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsemesh.moe.weights import TENSORS, Experts, new_gradient

T = TypeVar("T", covariant=True)


class Routing(NamedTuple):
    """Slots sorted by expert, stably. Slot `t*K + k` is token t's k-th choice; a row is a place in the sorted order.

    All three are int32. Rows from the last offset on belong to no expert, and hold no defined value in any buffer.
    """

    offsets: Tensor
    """`[E + 1]`: expert e owns rows `offsets[e]` up to `offsets[e + 1]`."""
    slot_of_row: Tensor
    """`[R]`. R is T*K, unless the caller knows that fewer slots name an expert."""
    row_of_slot: Tensor
    """`[T, K]`, with -1 for "no expert"."""


def new_routing(indices: Tensor, groups: int, rows: int) -> Routing:
    """Buffers for sorting `indices [T, K]`, of which at most `rows` are in `range(groups)`."""
    new, int32 = indices.new_empty, torch.int32
    return Routing(new(groups + 1, dtype=int32), new(rows, dtype=int32), new(*indices.shape, dtype=int32))


class Gathered(NamedTuple):
    """A `[T, C]` matrix with contiguous rows, seen in expert order without being copied."""

    tokens: Tensor
    slot_of_row: Tensor
    top_k: int


class Chunk(NamedTuple):
    """The part of every expert's rows that a pass computes now, and what it has to mind. One device has one chunk.

    With several, `Routing` is sorted by expert and then by chunk, so `offsets` has `E * of + 1` entries.
    """

    number: int = 0
    of: int = 1
    is_streamed: bool = False
    """Whether other chunks' tokens may still be arriving, so that only this chunk's can be read."""
    usual_rows: int = 0
    """Under expert parallelism, those of an average rank, which the config is chosen for."""
    first_sms: int = 0
    """The SM budget of the first GEMM. Zero is the whole of a GPU that runs nothing else."""
    other_sms: int = 0

    @property
    def is_parallel(self) -> bool:
        """Whether these are the local experts of a rank."""
        return self.usual_rows > 0


WHOLE = Chunk()


class Gradients(NamedTuple, Generic[T]):
    """For each argument that can have a gradient: whether it is needed, or else its buffer, which is None if not."""

    x: T
    weights: T
    experts: Experts[T]

    def flatten(self) -> list[T | None]:
        """As an operator takes them."""
        return [self.x, self.weights, *self.experts.tensors]

    @property
    def need_tokens(self: "Gradients[Any]") -> bool:
        """Whether forward has to keep x."""
        return any((*self.experts.gate_up.parts, self.experts.gate_up.a))

    @property
    def need_pre(self: "Gradients[Any]") -> bool:
        """Whether any lies behind the pre-activation."""
        return bool(self.x) or any(self.experts.gate_up)

    @property
    def need_hidden(self: "Gradients[Any]") -> bool:
        """Whether any is a GEMM with the activation."""
        return any((*self.experts.down.parts, self.experts.down.a))


def gradients_of(experts: Experts[Any], x: Any, weights: Any, *tensors: Any) -> Gradients[Any]:
    """Undo `Gradients.flatten`."""
    return Gradients(x, weights, experts.with_tensors(tensors))


def in_places(present: Iterable[Tensor], needed: Gradients[bool]) -> list[Tensor | None]:
    """An operator returns only the needed gradients. Put None between them, as in `Gradients.flatten`."""
    remaining = iter(present)
    return [next(remaining) if need else None for need in needed.flatten()]


# PEFT's B is a view with the experts innermost, and so is its gradient, which then reaches the parameter uncopied.
_NEW_GRADIENT: list[Any] = [torch.empty_like if name.endswith(("_a", "_b")) else new_gradient for name in TENSORS]


def new_gradients(experts: Experts[Tensor], needed: Experts[bool]) -> list[Tensor]:
    """Buffers for the gradients of the parameters that learn."""
    triples = zip(_NEW_GRADIENT, experts.tensors, needed.tensors, strict=True)
    return [new(each) for new, each, need in triples if need and each is not None]


class Call(NamedTuple):
    """What both passes know of one call, beside its tensors."""

    forward_config: Sequence[int]
    backward_config: Sequence[int]
    dtype: torch.dtype
    """To compute and to send in."""
    x_dtype: torch.dtype
    weights_dtype: torch.dtype
    needed: Gradients[bool]
    divisor: int = 1
    """Of the parameters' gradients."""

    @property
    def trains(self) -> bool:
        """Whether there may be a backward."""
        return any(self.needed.flatten())


class Kept(NamedTuple):
    """What forward leaves for backward, beside the parameters."""

    tokens: Tensor | None
    """Those that the experts got, if `Gradients.need_tokens`."""
    weights: Tensor
    pre: Tensor
    """`[R, kept_width]`: the pre-activation, and LoRA's low-rank values."""
    routing: Routing
    plan: Sequence[Tensor] = ()
    """A transport's dispatch plan."""

    def flatten(self) -> list[Any]:
        """As autograd saves them."""
        return [self.tokens, self.weights, self.pre, *self.routing, *self.plan]


def kept_of(
    tokens: Tensor | None, weights: Tensor, pre: Tensor, offsets: Tensor, slot_of_row: Tensor, row_of_slot: Tensor,
    *plan: Tensor,
) -> Kept:  # fmt: skip
    """Undo `Kept.flatten`."""
    return Kept(tokens, weights, pre, Routing(offsets, slot_of_row, row_of_slot), plan)


def weights_upstream(dtype: torch.dtype) -> bool:
    """Whether, for `down`'s gradient, the routing weight multiplies the output gradient instead of the activation.

    The activation is at hand in an epilogue, so weighting it is free. In float16 that product can underflow, and loss
    scaling lifts only the output gradient.
    """
    return dtype == torch.float16


def low_rank_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of LoRA's factors and low-rank values in backward.

    B starts at zero and stays small, so float16 has not the range for it, nor for a gradient that comes through it.
    """
    return torch.float32 if dtype == torch.float16 else dtype
