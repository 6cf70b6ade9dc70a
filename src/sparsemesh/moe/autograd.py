"""What is kept between the two operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.arguments import refuse_create_graph
from sparsemesh.moe.configs import MoEConfig, to_numbers
from sparsemesh.moe.operators import moe_backward, moe_forward, spread_out
from sparsemesh.moe.problem import Experts, Function


class _Options(NamedTuple):
    function: Function
    forward_config: list[int]
    backward_config: list[int]
    dtype: torch.dtype


class _FusedMoE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: _Options, indices: Tensor, x: Tensor, weights: Tensor,
        gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    ) -> Tensor:  # fmt: skip
        parameters = (gate_up, up, down, gate_up_bias, down_bias)
        results: tuple[Tensor, ...] = moe_forward(
            x, indices, weights, *parameters, *options.function, options.forward_config, options.dtype, True
        )
        out, *kept = results
        ctx.options, ctx.x_dtype = options, x.dtype
        ctx.needed = [tensor is not None and tensor.requires_grad for tensor in (x, weights, *parameters)]
        first_matrix_learns = ctx.needed[2] or ctx.needed[3]
        ctx.save_for_backward(*kept, x if first_matrix_learns else None, weights, *parameters)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("fused_moe", "sparsemesh.moe.reference.fused_moe")
        options = ctx.options
        grads = moe_backward(
            grad_out, *ctx.saved_tensors, *options.function, options.backward_config, ctx.x_dtype, ctx.needed
        )
        return None, None, *spread_out(grads, ctx.needed)


def apply_experts(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, config: MoEConfig, dtype: torch.dtype
) -> Tensor:
    """Run the layer on checked, two-dimensional inputs, computing in `dtype`."""
    function, parameters = experts.function, experts.parameters
    out: Tensor
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weights, *parameters)):
        options = _Options(function, to_numbers(config.forward), to_numbers(config.backward), dtype)
        out = _FusedMoE.apply(options, indices, x, weights, *parameters)  # type: ignore[no-untyped-call]
    else:
        out = moe_forward(x, indices, weights, *parameters, *function, to_numbers(config.forward), dtype, False)[0]
    return out
