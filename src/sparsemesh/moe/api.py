"""`fused_moe`: its documentation, and the way from its arguments to the operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import check_flag
from sparsemesh.moe import autograd  # noqa: F401 (it gives the operator its derivative)
from sparsemesh.moe.activation import Activation, as_activation
from sparsemesh.moe.arguments import check_call, check_fp8, check_pair
from sparsemesh.moe.configs import MoEConfig, to_numbers
from sparsemesh.moe.lora import LoRA, scales_of
from sparsemesh.moe.operators import moe_forward, replayed_forward
from sparsemesh.moe.quantized.weight import Matrix, QuantizedWeight
from sparsemesh.moe.weights import ExpertMatrix, Experts, assemble


def fused_moe(
    x: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up: Matrix | tuple[Matrix, Matrix],
    down: Matrix,
    *,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: LoRA | None = None,
    fp8: bool = False,
    config: MoEConfig | None = None,
) -> Tensor:
    """For each token, the weighted sum over its K experts of `down(activation(gate(x), up(x)))`.

    No token is dropped, results repeat bitwise, and on a GPU nothing waits for the host. Gradients reach `x`,
    `expert_weights`, the matrices, the biases and LoRA's factors.

    Args:
        x: `[..., H]`, in bfloat16, float16 or float32 (float64 runs in plain PyTorch).
        expert_indices: `[..., K]`, int32 or int64. An index outside `[0, E)` means "no expert", and adds exact zeros.
        expert_weights: `[..., K]`, in x's dtype or float32.
        gate_up: `[E, 2I, H]` with the gate first, or a `(gate, up)` pair of `[E, I, H]`. `[E, I, H]` for an ungated
            activation. Any strides will do, and nothing is copied. It may be a `QuantizedWeight`, which is frozen.
        down: `[E, H, I]`, likewise.
        activation: An `Activation`, or the name of a kind.
        interleaved: Gate and up alternate along `gate_up`'s rows and `gate_up_bias`'s columns, gate first.
        gate_up_bias: `[E, 2I]`, also beside a pair; `[E, I]` for an ungated activation.
        down_bias: `[E, H]`, added before the routing weight is applied.
        lora: Low-rank adapters on the matrices. No tensor of the experts' size is made for them.
        fp8: Round what enters each GEMM to e4m3, with a scale for each 128 columns of a row, in both passes. It changes
            the results by a few percent. Both matrices must be `QuantizedWeight`s in "fp8" or "mxfp4".
        config: Forces the kernels' tiling. By default it is chosen from the shape and the GPU.

    Returns:
        `[..., H]` in x's dtype, or under autocast in autocast's.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    experts = as_experts(gate_up, down, activation, interleaved, gate_up_bias, down_bias, lora, fp8)
    return shaped_like(x, _rows_out(x, expert_indices, expert_weights, config, experts[2:], *experts.tensors)[0])


@replayed_forward
def _rows_out(
    x: Tensor, indices: Tensor, weights: Tensor, config: MoEConfig | None, function: Any, *tensors: Tensor | None
) -> Sequence[Tensor]:
    """A replay skips the checks too, which its signature has passed."""
    dtype = check_call(x, indices, weights, experts := assemble(tensors, *function), config)
    out, *_ = moe_forward(*flattened(x, indices, weights), *config_numbers(config), dtype, False, *experts.flatten())
    return (out,)


def as_experts(
    gate_up: Matrix | tuple[Matrix, Matrix], down: Matrix, activation: str | Activation = "swiglu",
    interleaved: bool = False, gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
    lora: LoRA | None = None, fp8: bool = False,
) -> Experts[Tensor]:  # fmt: skip
    """From `fused_moe`'s arguments. `check_call` checks the tensors."""
    if isinstance(gate_up, (tuple, list)):
        if len(gate_up) != 2:
            raise ValueError(f"gate_up must be one tensor or a (gate, up) pair, got {len(gate_up)} items")
        first, second = gate_up
        check_pair(first, second)
    else:
        first, second = gate_up, None
    check_flag("interleaved", interleaved)
    if fp8 is not False:
        check_fp8(fp8, gate_up=first, down=down)
    factors: tuple[Any, Any] = (), ()
    if lora is not None:
        if not isinstance(lora, LoRA):
            raise TypeError(f"lora must be a sparsemesh.LoRA or None, got {type(lora).__name__}")
        factors = (lora.gate_up_a, lora.gate_up_b), (lora.down_a, lora.down_b)
    function = as_activation(activation), interleaved, None if lora is None else scales_of(lora)
    up_matrix, down_matrix = (
        _matrix(first, second, gate_up_bias, *factors[0]),
        _matrix(down, None, down_bias, *factors[1]),
    )
    if up_matrix.scales is None and down_matrix.scales is None:
        return Experts(up_matrix, down_matrix, *function)
    return Experts(up_matrix, down_matrix, *function, (_columns(first), _columns(down)), fp8)


def _matrix(first: Any, second: Any, bias: Tensor | None, a: Any = None, b: Any = None) -> ExpertMatrix[Tensor]:
    if not isinstance(first, QuantizedWeight):
        return ExpertMatrix(first, second, bias, a, b)
    more, more_scales = (None, None) if second is None else (second.data, second.scales)
    return ExpertMatrix(first.data, more, bias, a, b, first.scales, more_scales)


def _columns(matrices: object) -> int:
    """0 for what `check_call` will refuse."""
    return matrices.shape[2] if isinstance(matrices, (Tensor, QuantizedWeight)) and len(matrices.shape) == 3 else 0


def config_numbers(config: MoEConfig | None) -> tuple[list[int], list[int]]:
    """Forward's and backward's, as operators take them."""
    return ([], []) if config is None else (to_numbers(config.forward), to_numbers(config.backward))


def flattened(x: Tensor, indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three with one row for each token."""
    if x.dim() == 2:
        return x, indices, weights
    tokens, top_k = math.prod(x.shape[:-1]), indices.shape[-1]
    return x.reshape(tokens, x.shape[-1]), indices.reshape(tokens, top_k), weights.reshape(tokens, top_k)


def shaped_like(x: Tensor, out: Tensor) -> Tensor:
    """Rows in x's shape. It is not a view: FSDP2 loses its hook on a view that the model adds to in place."""
    reshaped: Tensor = out if x.dim() == 2 else torch.ops.aten._unsafe_view(out, x.shape)
    return reshaped
