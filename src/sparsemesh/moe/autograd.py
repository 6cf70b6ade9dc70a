"""The operators' autograd rule, and what is kept between the two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import refuse_create_graph
from sparsemesh.core.operators import define_derivative
from sparsemesh.moe.configs import MoEConfig, to_numbers
from sparsemesh.moe.operators import moe_backward, moe_forward, spread_out
from sparsemesh.moe.problem import Experts

_NAMES = "fused_moe", "sparsemesh.moe.reference.fused_moe"


class _FusedMoE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[..., Any], options: Sequence[Any], indices: Tensor, x: Tensor, weights: Tensor,
        gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        """Autograd does not look into the list, so only the output has a gradient."""
        parameters = (gate_up, up, down, gate_up_bias, down_bias)
        *function, forward_config, backward_config, dtype = options
        out, *kept = compute(x, indices, weights, *parameters, *function, forward_config, backward_config, dtype, True)
        ctx.needed = [tensor is not None and tensor.requires_grad for tensor in (x, weights, *parameters)]
        ctx.options = *function, backward_config, x.dtype
        first_matrix_learns = ctx.needed[2] or ctx.needed[3]
        ctx.save_for_backward(*kept, x if first_matrix_learns else None, weights, *parameters)
        return out, kept

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        refuse_create_graph(*_NAMES)
        grads = moe_backward(grad_out, *ctx.saved_tensors, *ctx.options, ctx.needed)
        return None, None, None, *spread_out(grads, ctx.needed)


def _record(compute: Callable[..., Any], x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Backward needs the pre-activation, so `keep` is overruled: a traced graph cannot know if it will be trained."""
    out, kept = _FusedMoE.apply(compute, rest[5:-1], indices, x, weights, *rest[:5])  # type: ignore[no-untyped-call]
    return out, *kept


define_derivative(moe_forward, *_NAMES, _record)
define_derivative(moe_backward, *_NAMES, lambda *_: refuse_create_graph(*_NAMES))


def apply_experts(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, config: MoEConfig, dtype: torch.dtype
) -> Tensor:
    """Run the layer on checked, two-dimensional inputs, computing in `dtype`."""
    configs = to_numbers(config.forward), to_numbers(config.backward)
    out: Tensor = moe_forward(x, indices, weights, *experts.parameters, *experts.function, *configs, dtype, False)[0]
    return out
