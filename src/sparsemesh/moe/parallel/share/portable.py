"""A share's waves on the Triton kernels. They gather tokens in their loads, since a later wave's are not there yet."""

from functools import cache, partial

import torch
import triton
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.moe.backends.triton.activation_backward import ActivationGradients, activation_backward
from sparsemesh.moe.backends.triton.gemm import schedule_rows
from sparsemesh.moe.backends.triton.matrix_gradient import matrix_gradient
from sparsemesh.moe.backends.triton.passes import first_matrix_gradient, in_expert_order, input_gradient
from sparsemesh.moe.backends.triton.project import project
from sparsemesh.moe.backends.triton.reductions import bias_gradients, bias_terms
from sparsemesh.moe.backends.triton.up import project_up
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig
from sparsemesh.moe.parallel.share.problem import RowGradients, Stint
from sparsemesh.moe.problem import Gradients, weights_upstream


def weight_gradients(parts: Tensor, upstream: Tensor, stint: Stint) -> Tensor:
    """From each column tile's share `[R, P]`, the routing weights' gradients `[R]`."""
    by_row, bias = parts.sum(1), stint.experts.down_bias
    if bias is not None:
        by_row += bias_terms(in_expert_order(upstream, stint.routing, False), bias, stint.routing, stint.wave)
    return by_row


def forward(tokens: Tensor, pre: Tensor | None, results: Tensor, stint: Stint, config: ForwardConfig, gpu: GPU) -> None:
    """Fill the wave's rows of `results [R, H]`, and of `pre [R, 2I]` if it is given."""
    experts, routing, wave, _ = stint
    schedule = cache(partial(schedule_rows, routing.offsets, len(results), wave=wave))
    hidden, gathered = tokens.new_empty(len(results), experts.down.shape[2]), in_expert_order(tokens, routing, False)
    project_up(gathered, experts, pre, hidden, schedule(config.up.block_m), config.up, gpu)
    project([(hidden, experts.down.mT)], experts.down_bias, results, schedule(config.down.block_m), config.down, gpu)


def backward(
    upstream: Tensor, weights: Tensor, pre: Tensor, out: RowGradients, stint: Stint, config: BackwardConfig, gpu: GPU
) -> Tensor:
    """Fill the wave's rows of `out`. Return the routing weights' gradients `[R]`, of which only those rows count."""
    experts, routing, wave, _ = stint
    schedule, tile = cache(partial(schedule_rows, routing.offsets, len(pre), wave=wave)), config.activation
    parts = pre.new_empty(len(pre), triton.cdiv(experts.down.shape[2], tile.block_n), dtype=torch.float32)
    gathered, inner = in_expert_order(upstream, routing, False), ActivationGradients(*out[:2], parts)
    activation_backward(gathered, pre, weights, routing.slot_of_row, experts, inner, schedule(tile.block_m), tile, gpu)
    if out.x is not None and out.pre is not None:
        input_gradient(out.pre, experts, out.x, schedule(config.input.block_m), config.input, gpu)
    return weight_gradients(parts, upstream, stint)


def parameters(
    upstream: Tensor, tokens: Tensor | None, weights: Tensor, inner: RowGradients, grads: Gradients, stint: Stint,
    config: BackwardConfig, gpu: GPU,
) -> None:  # fmt: skip
    """Fill the gradients of the matrices and the biases, from all the rows."""
    routing, is_weighted = stint.routing, weights_upstream(upstream.dtype)
    rows = in_expert_order(upstream, routing, config.gather_once and not is_weighted)
    bias_gradients(rows, weights, inner.pre, routing, grads)
    if grads.down is not None and inner.hidden is not None:
        if is_weighted:
            rows = in_expert_order(upstream, routing, True, weights)
        matrix_gradient(rows, inner.hidden, routing.offsets, grads.down, config.weights, gpu)
    del rows
    if tokens is not None and inner.pre is not None:
        first_matrix_gradient(tokens, inner.pre, stint.experts, routing, grads, config, gpu)
