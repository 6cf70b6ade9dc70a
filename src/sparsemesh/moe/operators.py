"""Forward and backward as two torch operators.

They are opaque to `torch.compile`, so whatever depends on the token count (the config) or should not be kept
(autocast's copies) happens inside them. Forward's `backward_config` is for its autograd rule, in `autograd`.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run, launching, without_autocast
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.operators import define_operator
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.backends import torch as plain
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig, MoEShape, from_numbers
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.problem import Experts, Gradients, Routing, new_gradient

_PARAMETERS = "Tensor gate_up, Tensor? up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias"
OPTIONS = "str kind, float? limit, float? alpha, bool interleaved, int[] config"

activation_of = lru_cache(maxsize=64)(Activation)


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Quicker than `Tensor.to` where there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _shape(rows: int, down: Tensor) -> MoEShape:
    experts, model_width, expert_width = down.shape
    return MoEShape(rows, experts, model_width, expert_width, down.element_size())


def _new_pre(x: Tensor, indices: Tensor, gate_up: Tensor, up: Tensor | None, dtype: torch.dtype, keep: bool) -> Tensor:
    return x.new_empty(indices.numel() if keep else 0, gate_up.shape[1] * (1 if up is None else 2), dtype=dtype)


def _forward_fake(
    x: Tensor, indices: Tensor, weights: Tensor,
    gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    kind: str, limit: float | None, alpha: float | None, interleaved: bool, config: Sequence[int],
    backward_config: Sequence[int], dtype: torch.dtype, keep: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    shapes = ((down.shape[0] + 1,), (indices.numel(),), indices.shape)
    routing = (x.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return x.new_empty(x.shape, dtype=dtype), _new_pre(x, indices, gate_up, up, dtype, keep), *routing


def _forward(
    x: Tensor, indices: Tensor, weights: Tensor,
    gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    kind: str, limit: float | None, alpha: float | None, interleaved: bool, config: Sequence[int],
    backward_config: Sequence[int], dtype: torch.dtype, keep: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    pre = _new_pre(x, indices, gate_up, up, dtype, keep)
    if indices.numel() == 0:
        routing = Routing(*(x.new_zeros(shape, dtype=torch.int32) for shape in (len(down) + 1, 0, indices.shape)))
        return x.new_zeros(x.shape, dtype=dtype), pre, *routing
    experts = Experts(
        gate_up.to(dtype), cast(up, dtype), down.to(dtype), cast(gate_up_bias, dtype), cast(down_bias, dtype),
        activation_of(kind, limit, alpha), interleaved,
    )  # fmt: skip
    problem = (x.to(dtype), indices, weights, experts, pre if keep else None)
    if kernels_run("fused_moe", x.device, dtype):
        from sparsemesh.moe import dispatch

        gpu, given = gpu_of(x.device), from_numbers(ForwardConfig, config)
        with launching(x.device):
            launch = partial(dispatch.forward, *problem, gpu=gpu)
            out, routing = FORWARD.run(launch, _shape(indices.numel(), experts.down), gpu, given)
    else:
        if not config:
            FORWARD.from_environment()  # A malformed setting should show on the laptop, not first on the cluster.
        with without_autocast(x.device):
            out, routing = plain.forward(*problem)
    return out, pre, *routing


def _new_gradients(
    grad_out: Tensor, pre: Tensor, offsets: Tensor, slot_of_row: Tensor, row_of_slot: Tensor,
    x: Tensor | None, weights: Tensor,
    gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    kind: str, limit: float | None, alpha: float | None, interleaved: bool, config: Sequence[int],
    x_dtype: torch.dtype, needed: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """Buffers for the needed gradients only, in the order of `Gradients`. This is also the operator's fake."""
    others = zip((weights, gate_up, up, down, gate_up_bias, down_bias), needed[1:], strict=True)
    first = [grad_out.new_empty(grad_out.shape, dtype=x_dtype)] if needed[0] else []
    return first + [new_gradient(tensor) for tensor, need in others if need and tensor is not None]


def spread_out(present: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
    """Put the backward operator's results in their places."""
    remaining = iter(present)
    return Gradients(*[next(remaining) if need else None for need in needed])


def _backward(
    grad_out: Tensor, pre: Tensor, offsets: Tensor, slot_of_row: Tensor, row_of_slot: Tensor,
    x: Tensor | None, weights: Tensor,
    gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    kind: str, limit: float | None, alpha: float | None, interleaved: bool, config: Sequence[int],
    x_dtype: torch.dtype, needed: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    routing, dtype = Routing(offsets, slot_of_row, row_of_slot), pre.dtype
    buffers = _new_gradients(
        grad_out, pre, *routing, x, weights, gate_up, up, down, gate_up_bias, down_bias,
        kind, limit, alpha, interleaved, config, x_dtype, needed,
    )  # fmt: skip
    if pre.shape[0] == 0:
        return [buffer.zero_() for buffer in buffers]
    grads = spread_out(buffers, needed)
    if grads.x is not None:  # Nothing else reads the first matrix's values.
        gate_up, up = gate_up.to(dtype), cast(up, dtype)
    experts = Experts(
        gate_up, up, down.to(dtype), None, cast(down_bias, dtype), activation_of(kind, limit, alpha), interleaved
    )
    problem = (grad_out, cast(x, dtype), weights, experts, pre, routing, grads)
    if kernels_run("fused_moe", pre.device, dtype):
        from sparsemesh.moe import dispatch

        gpu, given = gpu_of(pre.device), from_numbers(BackwardConfig, config)
        with launching(pre.device):
            BACKWARD.run(partial(dispatch.backward, *problem, gpu=gpu), _shape(pre.shape[0], experts.down), gpu, given)
    else:
        if not config:
            BACKWARD.from_environment()
        for buffer in buffers:
            buffer.zero_()
        with without_autocast(pre.device):
            plain.backward(*problem)
    return buffers


moe_forward = define_operator(
    f"moe_forward(Tensor x, Tensor indices, Tensor weights, {_PARAMETERS}, {OPTIONS}, int[] backward_config,"
    " ScalarType dtype, bool keep) -> (Tensor out, Tensor pre, Tensor offsets, Tensor slot_of_row, Tensor row_of_slot)",
    _forward,
    _forward_fake,
)
moe_backward = define_operator(
    "moe_backward(Tensor grad_out, Tensor pre, Tensor offsets, Tensor slot_of_row, Tensor row_of_slot,"
    f" Tensor? x, Tensor weights, {_PARAMETERS}, {OPTIONS}, ScalarType x_dtype, bool[] needed) -> Tensor[]",
    _backward,
    _new_gradients,
)
