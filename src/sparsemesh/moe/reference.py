"""The MoE layer as plain, differentiable PyTorch: the definition that every other path is held to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.arguments import is_autocasting
from sparsemesh.moe.activation import Activation, as_activation
from sparsemesh.moe.lora import LoRA, scales_of
from sparsemesh.moe.quantized.activations import rounded
from sparsemesh.moe.quantized.weight import Matrix, QuantizedWeight


def split_gate_up(both: Tensor, dim: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the gate half and the up half along `dim`, which counts from the front."""
    if interleaved:
        gate, up = both.unflatten(dim, (-1, 2)).unbind(dim + 1)
    else:
        gate, up = both.chunk(2, dim)
    return gate, up


def activate(pre: Tensor, activation: Activation, interleaved: bool = False) -> Tensor:
    """Map pre-activations `[rows, 2I]` (`[rows, I]` if ungated) to `[rows, I]`."""
    if not activation.gated:
        return curve(pre, activation)
    gate, up = split_gate_up(pre, 1, interleaved)
    if caps := activation.caps:
        return curve(gate, activation) * softcap(up, caps[1])
    if (limit := activation.clamp) is not None:
        if activation.clamps_after:
            return curve(gate, activation).clamp(max=limit) * up.clamp(-limit, limit)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return curve(gate, activation) * (up + 1 if activation.shifted else up)


def softcap(x: Tensor, cap: float) -> Tensor:
    """Close to x near zero, and never beyond `cap`."""
    return cap * torch.tanh(x / cap)


def curve(gate: Tensor, activation: Activation) -> Tensor:
    """The activation without its clamps and its up half."""
    if caps := activation.caps:
        return softcap(gate, caps[0]) * torch.sigmoid(gate)
    if activation.curve == "silu":
        return F.silu(gate) if activation.slope == 1 else gate * torch.sigmoid(activation.slope * gate)
    if activation.curve == "relu2":
        return F.relu(gate).square()
    return F.gelu(gate, approximate="tanh" if activation.curve == "gelu_tanh" else "none")


def mix_experts(
    x: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    function: Callable[[Tensor], Tensor],
) -> Tensor:
    """The layer, one expert at a time, with any function between the two matrices."""
    tokens = x.reshape(-1, x.shape[-1])
    shape = (len(tokens), expert_indices.shape[-1])
    indices, weights = expert_indices.reshape(shape), expert_weights.reshape(shape)
    wide = torch.promote_types(x.dtype, torch.float32)
    out = torch.zeros_like(tokens, dtype=wide)
    # Unbinding once gives each matrix one gradient node; indexing would build a whole zero matrix per expert.
    for index, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, choice = torch.where(indices == index)
        pre = F.linear(tokens[token], first, None if gate_up_bias is None else gate_up_bias[index])
        result = F.linear(function(pre), second, None if down_bias is None else down_bias[index])
        out.index_add_(0, token, (result * weights[token, choice, None]).to(wide))
    return out.to(result.dtype).view(x.shape)


def _merged(matrices: Tensor, a: Tensor | None, b: Tensor | None, scale: float) -> Tensor:
    """The update is computed in the widest of the dtypes, and rounded once, with the sum."""
    if a is None or b is None:
        return matrices
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), matrices.dtype)
    return (matrices + scale * (b.to(wide) @ a.to(wide))).to(matrices.dtype)


def _in_fp8(values: Tensor) -> Tensor:
    """Rounded, with the gradient passing straight through."""
    return rounded(values.detach()) + (values - values.detach())


class _GradientInFP8(torch.autograd.Function):
    """The identity, whose gradient is rounded."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _in_fp8(grad)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent


_gradient_in_fp8: Callable[[Tensor], Tensor] = _GradientInFP8.apply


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
    config: object = None,
) -> Tensor:
    """The same function as `sparsemesh.fused_moe`, with no argument checks. `config` is ignored."""
    function = partial(activate, activation=as_activation(activation), interleaved=interleaved)

    def plain(matrices: Matrix) -> Tensor:
        return matrices.dequantize(x.dtype) if isinstance(matrices, QuantizedWeight) else matrices

    first = torch.cat([plain(each) for each in gate_up], 1) if isinstance(gate_up, (tuple, list)) else plain(gate_up)
    down = plain(down)
    if lora is not None:
        first_scale, second_scale = scales_of(lora)
        first = _merged(first, lora.gate_up_a, lora.gate_up_b, first_scale)
        down = _merged(down, lora.down_a, lora.down_b, second_scale)
    rest = expert_indices, expert_weights, first, down, gate_up_bias, down_bias
    if not fp8:
        return mix_experts(x, *rest, function)
    if is_autocasting(x.device) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _gradient_in_fp8(mix_experts(_in_fp8(x), *rest, lambda pre: _in_fp8(function(_gradient_in_fp8(pre)))))
