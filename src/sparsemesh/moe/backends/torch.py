"""Forward and backward in plain PyTorch, one expert at a time, for wherever the kernels cannot run.

It keeps for backward just what the kernels keep. Unlike them, it reads the experts' row counts back to the host.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.graphs import is_capturing
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.problem import WHOLE, Experts, Gradients, Routing, Wave, weights_upstream
from sparsemesh.moe.reference import activate, curve, split_gate_up


def sort_slots(indices: Tensor, experts: int) -> Routing:
    """Sort `[T, K]` expert indices."""
    routed = (indices >= 0) & (indices < experts)
    ordered, slot_of_row = indices.where(routed, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(experts + 1, dtype=ordered.dtype, device=ordered.device))
    row_of_slot = slot_of_row.argsort().view(indices.shape).where(routed, -1)
    return Routing(offsets.int(), slot_of_row.int(), row_of_slot.int().contiguous())


def busy_experts(routing: Routing, wave: Wave = WHOLE) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Each expert that has rows, with its rows, their slots and their tokens."""
    if is_capturing(routing.offsets.device):
        raise RuntimeError(
            "the experts run in plain PyTorch here, which waits for the host, so a CUDA graph cannot capture them; "
            "run them outside the graph, or see `sparsemesh info` for the devices and dtypes that have kernels"
        )
    runs = list(pairwise(routing.offsets.tolist()))
    for expert, (start, end) in enumerate(runs[wave.number :: wave.of]):
        if end > start:
            slots = routing.slot_of_row[start:end].long()
            yield expert, slice(start, end), slots, slots // routing.row_of_slot.shape[1]


def first_matrix(experts: Experts, expert: int) -> Tensor:
    """One expert's `[2I, H]`, also from a pair."""
    return experts.gate_up[expert] if experts.up is None else torch.cat((experts.gate_up[expert], experts.up[expert]))


def _row(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]


def _activation_backward(grad: Tensor, pre: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    """Written out, because autograd is switched off inside an operator."""
    if not activation.gated:
        return _curve_backward(grad, pre, activation)
    gate, up = split_gate_up(pre, 1, interleaved)
    limit = activation.clamp
    inner_gate, inner_up = (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))
    grad_gate = _curve_backward(grad * (inner_up + 1 if activation.shifted else inner_up), inner_gate, activation)
    grad_up = grad * curve(inner_gate, activation)
    if limit is not None:
        grad_gate, grad_up = grad_gate.masked_fill(gate > limit, 0), grad_up.masked_fill(up.abs() > limit, 0)
    return torch.stack((grad_gate, grad_up), dim=2 if interleaved else 1).flatten(1)


def _curve_backward(grad: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    result: Tensor
    if activation.curve == "silu":
        result = torch.ops.aten.silu_backward(grad, activation.slope * gate)
    elif activation.curve == "relu2":
        result = 2 * grad * F.relu(gate)
    else:
        result = torch.ops.aten.gelu_backward(grad, gate, approximate="none" if activation.curve == "gelu" else "tanh")
    return result


def run_expert(tokens: Tensor, experts: Experts, expert: int) -> tuple[Tensor, Tensor]:
    """One expert's pre-activation and result."""
    values = F.linear(tokens, first_matrix(experts, expert), _row(experts.gate_up_bias, expert))
    wide = values.to(torch.promote_types(tokens.dtype, torch.float32))
    hidden = activate(wide, experts.activation, experts.interleaved).to(tokens.dtype)
    return values, F.linear(hidden, experts.down[expert], _row(experts.down_bias, expert))


def differentiate(
    upstream: Tensor, pre: Tensor, weight: Tensor, experts: Experts, expert: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For one expert's rows: the pre-activation's gradient, the activation, and the weights' gradient.

    `weight` is `[rows, 1]`, in the dtype that sums are taken in. The activation has it, unless `weights_upstream`.
    """
    dtype, wide, values = pre.dtype, weight.dtype, pre.to(weight.dtype)
    hidden = activate(values, experts.activation, experts.interleaved)
    # Before the routing weight shrinks it, a scaled loss's gradient may be out of float16's range.
    roomy = wide if dtype == torch.float16 else dtype
    grad_hidden = (upstream.to(roomy) @ experts.down[expert].to(roomy)).to(wide)
    grad_weight = (grad_hidden * hidden).sum(1)
    if experts.down_bias is not None:
        grad_weight += upstream.to(wide) @ experts.down_bias[expert].to(wide)
    grad_pre = _activation_backward(grad_hidden * weight, values, experts.activation, experts.interleaved)
    return grad_pre.to(dtype), (hidden if weights_upstream(dtype) else hidden * weight).to(dtype), grad_weight


def parameter_gradients(
    upstream: Tensor, tokens: Tensor | None, weight: Tensor, grad_pre: Tensor | None, hidden: Tensor | None,
    grads: Gradients, expert: int, pair: bool,
) -> None:  # fmt: skip
    """Fill one expert's part of the gradients of the matrices and the biases, from its rows."""
    if grads.down is not None and hidden is not None:
        rows = (upstream * weight).to(hidden.dtype) if weights_upstream(hidden.dtype) else upstream
        grads.down[expert] = rows.T @ hidden
    if grads.down_bias is not None:
        grads.down_bias[expert] = (upstream * weight).sum(0)
    if grad_pre is None:
        return
    if grads.gate_up_bias is not None:
        grads.gate_up_bias[expert] = grad_pre.sum(0, dtype=weight.dtype)
    for half, out in zip(grad_pre.chunk(1 + pair, dim=1), (grads.gate_up, grads.up), strict=False):
        if out is not None and tokens is not None:
            out[expert] = half.T @ tokens


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, pre: Tensor | None
) -> tuple[Tensor, Routing]:
    """Compute the layer on `x [T, H]`, and fill `pre [T*K, 2I]` if it is given."""
    routing = sort_slots(indices, len(experts.down))
    wide = torch.promote_types(x.dtype, torch.float32)
    out, weights = x.new_zeros(x.shape, dtype=wide), weights.flatten().to(wide)
    for expert, rows, slots, tokens in busy_experts(routing):
        values, result = run_expert(x.index_select(0, tokens), experts, expert)
        if pre is not None:
            pre[rows] = values
        out.index_add_(0, tokens, result * weights[slots, None])
    return out.to(x.dtype), routing


def backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, experts: Experts, pre: Tensor, routing: Routing,
    grads: Gradients,
) -> None:  # fmt: skip
    """Fill `grads`, which the caller has zeroed. `x` is needed only for the first matrix."""
    wide, pair = torch.promote_types(pre.dtype, torch.float32), experts.up is not None
    grad_x, weights = grad_out.new_zeros(grad_out.shape, dtype=wide), weights.flatten().to(wide)
    for expert, rows, slots, tokens in busy_experts(routing):
        upstream, weight = grad_out.index_select(0, tokens), weights[slots, None]
        grad_pre, hidden, grad_weight = differentiate(upstream, pre[rows], weight, experts, expert)
        if grads.weights is not None:
            grads.weights.view(-1)[slots] = grad_weight.to(grads.weights.dtype)
        inputs = None if x is None else x.index_select(0, tokens)
        parameter_gradients(upstream, inputs, weight, grad_pre, hidden, grads, expert, pair)
        if grads.x is not None:
            grad_x.index_add_(0, tokens, (grad_pre @ first_matrix(experts, expert)).to(wide))
    if grads.x is not None:
        grads.x.copy_(grad_x)
