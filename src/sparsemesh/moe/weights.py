"""The experts' parameters, and their one way into a torch operator and out again.

Operators, autograd, the transports and the simulator carry whatever tensors an `ExpertMatrix` has, and name none.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsemesh.moe.activation import Activation
from sparsemesh.moe.quantized.activations import BLOCK
from sparsemesh.moe.quantized.formats import BY_DTYPES, Format

T = TypeVar("T", covariant=True)
"""Tensors, or something in the place of each: its gradient, whether it needs one, or its address and layout."""
U = TypeVar("U")


class ExpertMatrix(NamedTuple, Generic[T]):
    """One linear map of every expert, from K columns to N."""

    values: T
    """`[E, N, K]`, with any strides; or a `QuantizedWeight`'s data."""
    second: T | None = None
    """For a matrix that comes as a `(gate, up)` pair, up. It and `values` are then `[E, N / 2, K]` each."""
    bias: T | None = None
    """`[E, N]`."""
    a: T | None = None
    """`[E, r, K]`: LoRA's first factor."""
    b: T | None = None
    """`[E, N, r]`."""
    scales: T | None = None
    """Those of `values`, if it is quantized."""
    second_scales: T | None = None

    @property
    def parts(self) -> tuple[T, ...]:
        """The values, or both of a pair."""
        return (self.values,) if self.second is None else (self.values, self.second)

    @property
    def format(self: "ExpertMatrix[Any]") -> Format | None:
        """None unless it is quantized."""
        return None if self.scales is None else BY_DTYPES[self.values.dtype, self.scales.dtype]

    @property
    def bits(self: "ExpertMatrix[Any]") -> int:
        """Of one weight."""
        return found.bits if (found := self.format) else int(8 * self.values.dtype.itemsize)

    @property
    def scaled_parts(self) -> tuple[tuple[T, T | None], ...]:
        """Each of `parts` with its scales."""
        return tuple(zip(self.parts, (self.scales, self.second_scales), strict=False))

    @property
    def padded_rank(self: "ExpertMatrix[Any]") -> int:
        """Columns of a row after LoRA's first factor: the rank in whole MMA steps, or 0 without LoRA."""
        return 0 if self.a is None else -(-int(self.a.shape[1]) // 16) * 16

    def to(self: "ExpertMatrix[Any]", dtype: torch.dtype) -> "ExpertMatrix[Tensor]":
        """Cast to the dtype that is computed in. LoRA's factors stay: a backend casts them as it lays them out."""
        if self.scales is not None:
            return self if self.bias is None or self.bias.dtype == dtype else self._replace(bias=self.bias.to(dtype))
        for tensor in (cast := (self.values, self.second, self.bias)):
            if tensor is not None and tensor.dtype != dtype:
                values, second, bias = (each if each is None else each.to(dtype) for each in cast)
                return self._replace(values=values, second=second, bias=bias)
        return self


_FIELDS = len(ExpertMatrix._fields)
TENSORS = tuple(f"{matrix}_{field}" for matrix in ("gate_up", "down") for field in ExpertMatrix._fields)
"""The names of `Experts.tensors`."""
_OPTIONS = {
    "kind": "str", "limit": "float?", "alpha": "float?", "up_limit": "float?", "interleaved": "bool",
    "lora_scales": "float[]?", "columns": "SymInt[]?", "fp8": "bool", "decoded": "ScalarType?",
}  # fmt: skip
ARGUMENTS = _OPTIONS | dict.fromkeys(TENSORS, "Tensor?")
SCHEMA = ", ".join(f"{kind} {name}" for name, kind in ARGUMENTS.items())
"""The last arguments of an operator that takes `Experts.flatten()`. In a list, the tensors would not pass `vmap`."""


class Experts(NamedTuple, Generic[T]):
    """The experts' two matrices, and the function between them."""

    gate_up: ExpertMatrix[T]
    """`[E, 2I, H]`, or `[E, I, H]` if ungated."""
    down: ExpertMatrix[T]
    """`[E, H, I]`."""
    activation: Activation
    interleaved: bool
    lora_scales: tuple[float, ...] | None = None
    """For `gate_up` and for `down`."""
    columns: tuple[int, ...] | None = None
    """K of both, if either is quantized: the last element of a packed row may be padded."""
    fp8: bool = False
    """Whether the activations are rounded to FP8, and lie in the packed rows of `quantized.activations`."""
    decoded: torch.dtype | None = None
    """What a quantized matrix is decoded to, once `to` has said."""

    @property
    def tensors(self) -> tuple[T | None, ...]:
        """All of them, with None for those that are absent."""
        return *self.gate_up, *self.down

    def with_tensors(self, tensors: Iterable[U | None]) -> "Experts[U]":
        """The same function, with others in the place of `tensors`."""
        return assemble(tuple(tensors), *self[2:])

    def flatten(self) -> tuple[Any, ...]:
        """As an operator takes them, by `SCHEMA`."""
        function, options = self.activation, self[3:]
        return function.kind, function.limit, function.alpha, function.up_limit, *options, *self.gate_up, *self.down

    def to(self: "Experts[Any]", dtype: torch.dtype) -> "Experts[Tensor]":
        """Cast to the dtype that is computed in."""
        gate_up, down = self.gate_up.to(dtype), self.down.to(dtype)
        if self.columns is not None:
            return Experts._make((gate_up, down, *self[2:-1], dtype))
        return self if gate_up is self.gate_up and down is self.down else self._replace(gate_up=gate_up, down=down)

    @property
    def sizes(self: "Experts[Any]") -> tuple[int, int, int]:
        """E, H and I."""
        shape = self.down.values.shape
        return shape if self.columns is None else (shape[0], shape[1], self.columns[1])

    @property
    def dtype(self: "Experts[Any]") -> torch.dtype:
        """The one that is computed in, after `to`."""
        return self.decoded or self.down.values.dtype

    @property
    def in_halves(self) -> bool:
        """Whether `gate_up` has all of gate, and then all of up."""
        return self.activation.gated and not self.interleaved

    @property
    def splits_a_block(self) -> bool:
        """Whether one block of FP8 activations holds both gate's last gradients and up's first."""
        return self.fp8 and self.in_halves and self.sizes[2] % BLOCK > 0

    @property
    def pre_width(self) -> int:
        """Columns of the pre-activation: 2I, or I if ungated."""
        return self.sizes[2] * (2 if self.activation.gated else 1)

    @property
    def kept_width(self) -> int:
        """Columns that forward keeps of each row: the pre-activation, and then its low-rank values for LoRA."""
        if self.lora_scales is None:
            return self.pre_width
        return self.pre_width + -(-(self.gate_up.padded_rank + self.down.padded_rank) // 64) * 64

    def halves(self, both: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Split dimension 1 into views of gate and up. Interleaved and ungated tensors stay whole, as the first."""
        if both is None or not self.in_halves:
            return both, None
        gate, up = both.chunk(2, dim=1)
        return gate, up


def assemble(tensors: tuple[Any, ...], *function: Any) -> Experts[Any]:
    """From `Experts.tensors`, and its fields after the two matrices."""
    return Experts(ExpertMatrix(*tensors[:_FIELDS]), ExpertMatrix(*tensors[_FIELDS:]), *function)


_activation_of = lru_cache(maxsize=64)(Activation)


def unflatten(
    kind: str, limit: float | None, alpha: float | None, up_limit: float | None, interleaved: bool,
    lora_scales: Sequence[float] | None, columns: Sequence[int] | None, fp8: bool, decoded: torch.dtype | None,
    *flat: Any,
) -> Experts[Tensor]:  # fmt: skip
    """Undo `Experts.flatten`."""
    activation = _activation_of(kind, limit, alpha, up_limit)
    return assemble(
        flat, activation, interleaved, lora_scales and tuple(lora_scales), columns and tuple(columns), fp8, decoded
    )


def is_transposed(matrices: Tensor | None) -> bool:
    """Whether `[E, rows, columns]` is a transposed view."""
    return matrices is not None and matrices.stride(2) != 1 and matrices.stride(1) == 1


def new_gradient(of: Tensor) -> Tensor:
    """A matrix's gradient lies as the matrix does, so that autograd adopts it without a copy."""
    if of.dim() == 3 and is_transposed(of):
        return of.new_empty_strided(of.shape, (of.shape[1] * of.shape[2], 1, of.shape[1]))
    return of.new_empty(*of.shape)
