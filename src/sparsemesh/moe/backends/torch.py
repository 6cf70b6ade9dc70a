"""The steps in plain PyTorch, one expert at a time, for wherever the kernels cannot run.

Unlike the kernels, they read the experts' row counts back to the host.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.graphs import is_capturing
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.backends.interface import Backend, Rows
from sparsemesh.moe.problem import Gathered, Routing, weights_upstream
from sparsemesh.moe.quantized.activations import is_packed, pack, unpack
from sparsemesh.moe.quantized.formats import decode
from sparsemesh.moe.reference import activate, curve, softcap, split_gate_up
from sparsemesh.moe.weights import ExpertMatrix


def _wide(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In the dtype that sums of `dtype`, or of its own, are taken in."""
    return values.to(torch.promote_types(dtype or values.dtype, torch.float32))


def sort_slots(indices: Tensor, out: Routing) -> None:
    """Fill `out` from `[T, K]` expert indices."""
    experts = len(out.offsets) - 1
    routed = (indices >= 0) & (indices < experts)
    ordered, slot_of_row = indices.where(routed, experts).flatten().sort(stable=True)
    out.offsets[:] = torch.searchsorted(ordered, torch.arange(experts + 1, dtype=ordered.dtype, device=ordered.device))
    out.slot_of_row[:] = F.pad(slot_of_row, (0, len(out.slot_of_row) - len(slot_of_row)))
    out.row_of_slot[:] = slot_of_row.argsort().view(indices.shape).where(routed, -1)


def combine(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """Fill `out [T, H]` with the sum of each token's `rows`, times `weights [T, K]` if they are given."""
    total = _wide(torch.zeros_like(out), rows.dtype)
    for choice, row in enumerate(row_of_slot.unbind(1)):
        (routed,) = torch.where(row >= 0)
        terms = _wide(rows.index_select(0, row[routed]))
        total.index_add_(0, routed, terms if weights is None else terms.mul_(weights[routed, choice, None]))
    out.copy_(total)


def _matrix(matrices: ExpertMatrix[Tensor], expert: int, columns: int, dtype: torch.dtype) -> Tensor:
    """One expert's `[N, K]`, decoded to `dtype` if it is quantized."""
    parts = [
        values[expert] if scales is None else decode(values[expert], scales[expert], columns, dtype)
        for values, scales in matrices.scaled_parts
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _linear(rows: Tensor, low: Tensor | None, matrix: Tensor, factor: Tensor | None, bias: Tensor | None) -> Tensor:
    """`rows @ matrix.T + low @ factor.T + bias`. The low-rank term joins last, so that a zero changes no bit."""
    out = F.linear(rows, matrix, bias)
    if low is None or factor is None:
        return out
    return torch.addmm(out.to(low.dtype), low[:, : factor.shape[1]], factor.T.to(low.dtype))


def _at(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _forward(rows: Tensor, low: Tensor | None, matrices: ExpertMatrix[Tensor], expert: int) -> Tensor:
    matrix = _matrix(matrices, expert, rows.shape[1], rows.dtype)
    return _linear(rows, low, matrix, _at(matrices.b, expert), _at(matrices.bias, expert))


def _backward(grad: Tensor, low: Tensor | None, matrices: ExpertMatrix[Tensor], expert: int, columns: int) -> Tensor:
    factor = None if matrices.a is None else matrices.a[expert].T
    return _linear(grad, low, _matrix(matrices, expert, columns, grad.dtype).T.to(grad.dtype), factor, None)


def _activation_backward(grad: Tensor, pre: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    """Written out, because autograd is switched off inside an operator."""
    if not activation.gated:
        return _curve_backward(grad, pre, activation)
    gate, up = split_gate_up(pre, 1, interleaved)
    limit, caps, is_after = activation.clamp, activation.caps, activation.clamps_after
    inner_gate = gate if limit is None or is_after else gate.clamp(max=limit)
    inner_up = softcap(up, caps[1]) if caps else up if limit is None else up.clamp(-limit, limit)
    grad_gate = _curve_backward(grad * (inner_up + 1 if activation.shifted else inner_up), inner_gate, activation)
    value = curve(inner_gate, activation)
    grad_up = grad * (value.clamp(max=limit) if is_after else value)
    if caps:
        grad_up = _softcap_backward(grad_up, up, caps[1])
    if limit is not None:
        grad_gate = grad_gate.masked_fill((value if is_after else gate) > limit, 0)
        grad_up = grad_up.masked_fill(up.abs() > limit, 0)
    return torch.stack((grad_gate, grad_up), dim=2 if interleaved else 1).flatten(1)


def _softcap_backward(grad: Tensor, x: Tensor, cap: float) -> Tensor:
    return grad * (1 - torch.tanh(x / cap).square())


def _curve_backward(grad: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    result: Tensor
    if caps := activation.caps:
        s = torch.sigmoid(gate)
        result = _softcap_backward(grad * s, gate, caps[0]) + grad * softcap(gate, caps[0]) * s * (1 - s)
    elif activation.curve == "silu":
        result = torch.ops.aten.silu_backward(grad, activation.slope * gate)
    elif activation.curve == "relu2":
        result = 2 * grad * F.relu(gate)
    else:
        result = torch.ops.aten.gelu_backward(grad, gate, approximate="none" if activation.curve == "gelu" else "tanh")
    return result


class TorchBackend(Backend):
    """Its steps are documented in `Backend`."""

    @cached_property
    def _busy(self) -> list[tuple[int, slice]]:
        """Each expert that has rows in the chunk, with those rows."""
        if is_capturing(self.routing.offsets.device):
            raise RuntimeError(
                "the experts run in plain PyTorch here, which waits for the host, so a CUDA graph cannot capture them; "
                "run them outside the graph, or see `sparsemesh info` for the devices and dtypes that have kernels"
            )
        runs = list(pairwise(self.routing.offsets.tolist()))[self.chunk.number :: self.chunk.of]
        return [(expert, slice(start, end)) for expert, (start, end) in enumerate(runs) if end > start]

    def _read(self, operand: Rows, rows: slice, width: int) -> Tensor:
        if isinstance(operand, Gathered):
            values = operand.tokens.index_select(0, operand.slot_of_row[rows] // operand.top_k)
        else:
            values = operand[rows]
        return unpack(values, width, self.experts.dtype) if is_packed(values) else values

    def _write(self, out: Tensor, rows: slice, values: Tensor) -> None:
        out[rows] = pack(values.to(self.experts.dtype)) if is_packed(out) else values

    def _weighted(self, tokens: Rows, weights: Tensor) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
        """With each busy expert: its `tokens`, and its routing weights `[rows, 1]` in the dtype of sums."""
        weights, width = _wide(weights.flatten(), self.experts.dtype), self.experts.sizes[1]
        for expert, rows in self._busy:
            yield expert, rows, self._read(tokens, rows, width), weights[self.routing.slot_of_row[rows], None]

    def sort(self, indices: Tensor) -> None:
        sort_slots(indices, self.routing)

    def gather(self, tokens: Tensor, *, copy: bool = True, weights: Tensor | None = None) -> Rows:
        gathered = super().gather(pack(tokens) if self.experts.fp8 and not is_packed(tokens) else tokens)
        if weights is None:
            return gathered
        out = tokens.new_empty(len(self.routing.slot_of_row), tokens.shape[1])
        for _, rows, values, weight in self._weighted(gathered, weights):
            out[rows] = values * weight
        return out

    def shrink(self, rows: Rows, factor: Tensor, scale: float, low: Tensor) -> None:
        for expert, own in self._busy:
            values = self._read(rows, own, factor.shape[2]).to(low.dtype)
            low[own] = F.pad(
                F.linear(values, factor[expert].to(low.dtype)) * scale, (0, low.shape[1] - factor.shape[1])
            )

    def up(self, x: Rows, low: Tensor | None, pre: Tensor | None, hidden: Tensor) -> None:
        for expert, rows in self._busy:
            values = _forward(self._read(x, rows, self.experts.sizes[1]), _at(low, rows), self.experts.gate_up, expert)
            self._write(hidden, rows, activate(_wide(values), self.experts.activation, self.experts.interleaved))
            if pre is not None:
                pre[rows] = values

    def down(self, hidden: Tensor, low: Tensor | None, out: Tensor) -> None:
        for expert, rows in self._busy:
            values = self._read(hidden, rows, self.experts.sizes[2])
            out[rows] = _forward(values, _at(low, rows), self.experts.down, expert)

    def combine(self, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
        combine(rows, self.routing.row_of_slot, weights, out)

    def activation_backward(
        self, upstream: Rows, low: Tensor | None, pre: Tensor, weights: Tensor,
        grad_pre: Tensor | None, hidden: Tensor | None, grad_weights: Tensor | None,
    ) -> None:  # fmt: skip
        down, function = self.experts.down, (self.experts.activation, self.experts.interleaved)
        # Before the routing weight shrinks it, a scaled loss's gradient may be out of float16's range.
        roomy = torch.float32 if pre.dtype == torch.float16 else pre.dtype
        if grad_weights is not None and grad_weights.dim() == 2:
            grad_weights.zero_()
        for expert, rows, grad, weight in self._weighted(upstream, weights):
            grad_hidden = _wide(_backward(grad.to(roomy), _at(low, rows), down, expert, self.experts.sizes[2]))
            values = _wide(pre[rows])
            activation = activate(values, *function)
            if grad_pre is not None:
                self._write(grad_pre, rows, _activation_backward(grad_hidden * weight, values, *function))
            if hidden is not None:
                hidden[rows] = activation if weights_upstream(pre.dtype) else activation * weight
            if grad_weights is not None:
                by_row = (grad_hidden * activation).sum(1)
                if down.bias is not None:
                    by_row += _wide(grad) @ _wide(down.bias[expert])
                places = rows if grad_weights.dim() == 1 else self.routing.slot_of_row[rows]
                grad_weights.view(-1)[places] = by_row.to(grad_weights.dtype)

    def input_gradient(self, grad_pre: Tensor, low: Tensor | None, out: Tensor) -> None:
        for expert, rows in self._busy:
            grad = self._read(grad_pre, rows, self.experts.pre_width)
            out[rows] = _backward(grad, _at(low, rows), self.experts.gate_up, expert, out.shape[1])

    def weight_gradient(self, left: Rows, right: Rows, out: Tensor) -> None:
        out.zero_()
        for expert, rows in self._busy:
            out[expert] = self._read(left, rows, out.shape[1]).T @ self._read(right, rows, out.shape[2])

    def factor_gradient(self, low: Tensor, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        out.zero_()
        for expert, own in self._busy:
            thin = _wide(low[own, : out.shape[1]])
            if weights is not None:
                thin = thin * weights.flatten()[self.routing.slot_of_row[own], None]
            out[expert] = thin.T @ _wide(self._read(rows, own, out.shape[2]))

    def bias_gradient(self, rows: Rows, weights: Tensor | None, out: Tensor) -> None:
        out.zero_()
        if weights is None:
            for expert, own in self._busy:
                out[expert] = _wide(self._read(rows, own, out.shape[1])).sum(0)
        else:
            for expert, _, values, weight in self._weighted(rows, weights):
                out[expert] = (values * weight).sum(0)
