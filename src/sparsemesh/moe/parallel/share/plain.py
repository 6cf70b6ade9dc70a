"""A share's waves in plain PyTorch."""

import torch
from torch import Tensor

from sparsemesh.moe.backends import torch as plain
from sparsemesh.moe.parallel.share.problem import RowGradients, Stint
from sparsemesh.moe.problem import Gradients


def _wide(values: Tensor, beside: Tensor) -> Tensor:
    return values.to(torch.promote_types(beside.dtype, torch.float32))


def forward(tokens: Tensor, pre: Tensor | None, results: Tensor, stint: Stint) -> None:
    """Fill the wave's rows of `results [R, H]`, and of `pre [R, 2I]` if it is given."""
    for expert, rows, _, chosen in plain.busy_experts(stint.routing, stint.wave):
        values, results[rows] = plain.run_expert(tokens[chosen], stint.experts, expert)
        if pre is not None:
            pre[rows] = values


def backward(upstream: Tensor, weights: Tensor, pre: Tensor, out: RowGradients, stint: Stint) -> Tensor:
    """Fill the wave's rows of `out`. Return the routing weights' gradients `[R]`, of which only those rows count."""
    weights = _wide(weights.flatten(), pre)
    by_row = weights.new_zeros(len(pre))
    for expert, rows, slots, chosen in plain.busy_experts(stint.routing, stint.wave):
        grad_pre, hidden, by_row[rows] = plain.differentiate(
            upstream[chosen], pre[rows], weights[slots, None], stint.experts, expert
        )
        if out.pre is not None:
            out.pre[rows] = grad_pre
        if out.hidden is not None:
            out.hidden[rows] = hidden
        if out.x is not None:
            out.x[rows] = grad_pre @ plain.first_matrix(stint.experts, expert)
    return by_row


def parameters(
    upstream: Tensor, tokens: Tensor | None, weights: Tensor, inner: RowGradients, grads: Gradients, stint: Stint
) -> None:
    """Fill the gradients of the matrices and the biases, which the caller has zeroed, from all the rows."""
    weights, pair = _wide(weights.flatten(), upstream), stint.experts.up is not None
    for expert, rows, slots, chosen in plain.busy_experts(stint.routing):
        grad_pre, hidden = (None if each is None else each[rows] for each in inner[:2])
        inputs = None if tokens is None else tokens[chosen]
        weight = weights[slots, None]
        plain.parameter_gradients(upstream[chosen], inputs, weight, grad_pre, hidden, grads, expert, pair)


def sum_rows(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """Fill `out [T, H]` with the sum of each token's `rows`, times `weights [T, K]` if they are given."""
    total = _wide(torch.zeros_like(out), rows)
    for choice, row in enumerate(row_of_slot.unbind(1)):
        (routed,) = torch.where(row >= 0)
        terms = _wide(rows[row[routed]], rows)
        total[routed] += terms if weights is None else terms * weights[routed, choice, None]
    out.copy_(total)
