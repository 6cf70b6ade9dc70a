"""Forward and backward on the Hopper products. The sort, the combine and the small sums are the Triton kernels."""

import torch
from torch import Tensor

from sparsemesh.card import Card
from sparsemesh.hopper import launch
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.hopper import products
from sparsemesh.moe.kernels.activation_backward import ActivationGradients
from sparsemesh.moe.kernels.operands import Gathered, is_aligned
from sparsemesh.moe.kernels.permute import combine, spread
from sparsemesh.moe.kernels.reductions import bias_gradient, bias_terms, weight_gradient
from sparsemesh.moe.kernels.routing import sort_slots
from sparsemesh.moe.problem import Experts, Gradients, Routing, is_flipped


def can_take(experts: Experts, backward: bool) -> bool:
    """Whether TMA can read the matrices, and the kernels have their dtype and layout.

    Backward rounds the activation's gradient before the routing weight shrinks it, which a scaled loss would push out
    of float16's range.
    """
    _, model_width, expert_width = experts.down.shape
    matrices = [matrix for matrix in (experts.gate_up, experts.up, experts.down) if matrix is not None]
    return (
        experts.down.dtype in ((torch.bfloat16,) if backward else (torch.bfloat16, torch.float16))
        and model_width % 8 == expert_width % 8 == 0
        and all(is_aligned(matrix.mT if is_flipped(matrix) else matrix) for matrix in matrices)
        and (experts.up is None or is_flipped(experts.up) == is_flipped(experts.gate_up))
    )


def _in_expert_order(tokens: Tensor, routing: Routing, config: HopperConfig) -> Tensor | Gathered:
    if not is_aligned(tokens) or tokens.stride(0) >= 2**31:
        tokens = tokens.clone(memory_format=torch.contiguous_format)
    if config.gather_once:
        return spread(tokens, routing)
    return Gathered(tokens, routing.slot_of_row, routing.row_of_slot.shape[1])


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, pre: Tensor | None, config: HopperConfig, card: Card
) -> tuple[Tensor, Routing]:
    """Compute the layer on `x [T, H]`, and fill `pre [T*K, 2I]` if it is given."""
    rows = indices.numel()
    num_experts, model_width, expert_width = experts.down.shape
    routing = sort_slots(indices.contiguous(), num_experts)
    tokens, hidden = _in_expert_order(x, routing, config), x.new_empty(rows, expert_width)
    # A copy of the tokens has done its work by the time that the results come.
    results = tokens if isinstance(tokens, Tensor) else x.new_empty(rows, model_width)
    both = [products.up(tokens, experts, pre, hidden, config), products.down(hidden, experts, results, config)]
    launch.start(both, routing.offsets, card)
    del tokens, hidden

    out = x.new_empty(x.shape)
    combine(results, routing, weights.contiguous(), out)
    return out, routing


def backward(
    grad_out: Tensor,
    x: Tensor | None,
    weights: Tensor,
    experts: Experts,
    pre: Tensor,
    routing: Routing,
    grads: Gradients,
    config: HopperConfig,
    card: Card,
) -> None:
    """Fill `grads`. `x` is needed only for the first matrix.

    The products after the first overlap, so every temporary lives to the end. The matrices' gradients go ahead of x's,
    whose small, even tiles then fill the gaps that a busy expert's long ones leave.
    """
    rows, weights = pre.shape[0], weights.contiguous()
    _, model_width, expert_width = experts.down.shape
    upstream = _in_expert_order(grad_out, routing, config)
    tokens = None if x is None else _in_expert_order(x, routing, config)
    parts = -(-expert_width // products.COLUMNS)
    inner = ActivationGradients(
        pre=torch.empty_like(pre) if grads.need_pre else None,
        weighted_hidden=None if grads.down is None else pre.new_empty(rows, expert_width),
        weight_parts=None if grads.weights is None else pre.new_empty(rows, parts, dtype=torch.float32),
    )
    grad_rows = None if grads.x is None else pre.new_empty(rows, model_width)

    work = [products.activation_backward(upstream, pre, weights, routing.slot_of_row, experts, inner, config)]
    if grads.down is not None and inner.weighted_hidden is not None:
        work.append(products.matrix_gradient(upstream, inner.weighted_hidden, grads.down, config, tokens_first=True))
    if inner.pre is not None:
        matrices = (experts.gate_up,) if experts.up is None else (experts.gate_up, experts.up)
        halves = (inner.pre,) if experts.up is None else inner.pre.chunk(2, dim=1)
        for half, out in zip(halves, (grads.gate_up, grads.up), strict=False):
            if tokens is not None and out is not None:
                work.append(products.matrix_gradient(tokens, half, out, config, tokens_first=False))
        if grad_rows is not None:
            work.append(products.input_gradient(inner.pre, matrices, grad_rows, config))
    launch.start(work, routing.offsets, card, independent_from=1)

    if grads.x is not None and grad_rows is not None:
        combine(grad_rows, routing, None, grads.x)
    if grads.weights is not None and inner.weight_parts is not None:
        from_bias = None if experts.down_bias is None else bias_terms(upstream, experts.down_bias, routing)
        weight_gradient(inner.weight_parts, from_bias, routing, grads.weights)
    if grads.down_bias is not None:
        bias_gradient(upstream, weights, routing, grads.down_bias)
    if grads.gate_up_bias is not None and inner.pre is not None:
        bias_gradient(inner.pre, None, routing, grads.gate_up_bias)
