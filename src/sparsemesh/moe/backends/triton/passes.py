"""Forward and backward as sequences of kernel launches. Nothing here reads a value back from the device."""

from functools import cache, partial

import torch
import triton
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.moe.backends.triton.activation_backward import ActivationGradients, activation_backward
from sparsemesh.moe.backends.triton.gemm import Schedule, schedule_rows
from sparsemesh.moe.backends.triton.matrix_gradient import matrix_gradient
from sparsemesh.moe.backends.triton.operands import Gathered
from sparsemesh.moe.backends.triton.permute import combine, spread
from sparsemesh.moe.backends.triton.project import project
from sparsemesh.moe.backends.triton.reductions import bias_gradients, bias_terms, weight_gradient
from sparsemesh.moe.backends.triton.routing import sort_slots
from sparsemesh.moe.backends.triton.up import project_up
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig, Tile
from sparsemesh.moe.problem import Experts, Gradients, Routing, weights_upstream


def in_expert_order(tokens: Tensor, routing: Routing, copy: bool, weights: Tensor | None = None) -> Tensor | Gathered:
    """Tokens as the products read them: copied, or gathered in the loads. Times `weights [T, K]`, they are copied."""
    if tokens.stride(1) != 1:
        tokens = tokens.contiguous()
    if copy or weights is not None:
        return spread(tokens, routing, weights)
    return Gathered(tokens, routing.slot_of_row, routing.row_of_slot.shape[1])


def first_matrix_gradient(
    x: Tensor, grad_pre: Tensor, experts: Experts, routing: Routing, grads: Gradients, config: BackwardConfig,
    gpu: GPU,
) -> None:  # fmt: skip
    """Fill the gradient of `gate_up`, or those of a pair that are asked for."""
    tokens, halves = in_expert_order(x, routing, config.gather_once), grad_pre.chunk(len(experts.first_matrices), dim=1)
    for half, out in zip(halves, (grads.gate_up, grads.up), strict=False):
        if out is not None:
            matrix_gradient(half, tokens, routing.offsets, out, config.weights, gpu)


def input_gradient(grad_pre: Tensor, experts: Experts, out: Tensor, schedule: Schedule, tile: Tile, gpu: GPU) -> None:
    """Fill `out [R, H]` with `grad_pre [R, 2I]` times `gate_up`."""
    matrices = experts.first_matrices
    project(list(zip(grad_pre.chunk(len(matrices), dim=1), matrices, strict=True)), None, out, schedule, tile, gpu)


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, pre: Tensor | None, config: ForwardConfig, gpu: GPU
) -> tuple[Tensor, Routing]:
    """Compute the layer on `x [T, H]`, and fill `pre [T*K, 2I]` if it is given."""
    rows = indices.numel()
    num_experts, model_width, expert_width = experts.down.shape
    routing = sort_slots(indices.contiguous(), num_experts)
    schedule = cache(partial(schedule_rows, routing.offsets, rows))

    hidden = x.new_empty(rows, expert_width)
    tokens = in_expert_order(x, routing, config.gather_once)
    project_up(tokens, experts, pre, hidden, schedule(config.up.block_m), config.up, gpu)
    del tokens

    results = x.new_empty(rows, model_width)
    project([(hidden, experts.down.mT)], experts.down_bias, results, schedule(config.down.block_m), config.down, gpu)
    del hidden

    out = x.new_empty(x.shape)
    combine(results, routing.row_of_slot, weights.contiguous(), out)
    return out, routing


def backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, experts: Experts, pre: Tensor, routing: Routing,
    grads: Gradients, config: BackwardConfig, gpu: GPU,
) -> None:  # fmt: skip
    """Fill `grads`. `x` is needed only for the first matrix. Each temporary goes before the next large one comes."""
    rows, weights = len(pre), weights.contiguous()
    _, model_width, expert_width = experts.down.shape
    schedule = cache(partial(schedule_rows, routing.offsets, rows))

    tile = config.activation
    upstream = in_expert_order(grad_out, routing, config.gather_once)
    parts = triton.cdiv(expert_width, tile.block_n)
    inner = ActivationGradients(
        pre=torch.empty_like(pre) if grads.need_pre else None,
        hidden=None if grads.down is None else pre.new_empty(rows, expert_width),
        weight_parts=None if grads.weights is None else pre.new_empty(rows, parts, dtype=torch.float32),
    )
    activation_backward(upstream, pre, weights, routing.slot_of_row, experts, inner, schedule(tile.block_m), tile, gpu)
    if grads.weights is not None and inner.weight_parts is not None:
        from_bias = None if experts.down_bias is None else bias_terms(upstream, experts.down_bias, routing)
        weight_gradient(inner.weight_parts, from_bias, routing, grads.weights)
    bias_gradients(upstream, weights, inner.pre, routing, grads)
    if grads.down is not None and inner.hidden is not None:
        if weights_upstream(pre.dtype):
            del upstream
            upstream = in_expert_order(grad_out, routing, True, weights)
        matrix_gradient(upstream, inner.hidden, routing.offsets, grads.down, config.weights, gpu)
    grad_pre = inner.pre
    del upstream, inner
    if grad_pre is None:
        return

    if x is not None:
        first_matrix_gradient(x, grad_pre, experts, routing, grads, config, gpu)
    if grads.x is not None:
        grad_rows = pre.new_empty(rows, model_width)
        input_gradient(grad_pre, experts, grad_rows, schedule(config.input.block_m), config.input, gpu)
        combine(grad_rows, routing.row_of_slot, None, grads.x)
