"""`fused_moe`: its documentation and its argument checks."""

import math

import torch
from torch import Tensor

from sparsemesh.core.arguments import FLOATS, check_flag, check_integers, check_tensor, is_autocasting
from sparsemesh.moe.activation import Activation, as_activation
from sparsemesh.moe.autograd import apply_experts
from sparsemesh.moe.configs import MoEConfig
from sparsemesh.moe.problem import Experts

MAX_SLOTS = 2**30
"""The most (token, choice) pairs in one call: what a TMA descriptor of ragged rows can address."""
_MAX_EXPERTS = 2**19
"""The sort packs an expert, its wave and a place in a chunk into 31 bits."""
_AUTOMATIC = MoEConfig()


def fused_moe(
    x: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    *,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    config: MoEConfig | None = None,
) -> Tensor:
    """For each token, the weighted sum over its K experts of `down(activation(gate(x), up(x)))`.

    No token is dropped, results repeat bitwise, and on a GPU nothing waits for the host. Gradients reach `x`,
    `expert_weights`, the matrices and the biases.

    Args:
        x: `[..., H]`, in bfloat16, float16 or float32 (float64 runs in plain PyTorch).
        expert_indices: `[..., K]`, int32 or int64. An index outside `[0, E)` means "no expert", and adds exact zeros.
        expert_weights: `[..., K]`, in x's dtype or float32.
        gate_up: `[E, 2I, H]` with the gate first, or a `(gate, up)` pair of `[E, I, H]`. `[E, I, H]` for an ungated
            activation. Any strides will do, and nothing is copied.
        down: `[E, H, I]`, with any strides.
        activation: An `Activation`, or the name of a kind.
        interleaved: Gate and up alternate along `gate_up`'s rows and `gate_up_bias`'s columns, gate first.
        gate_up_bias: `[E, 2I]`, also beside a pair; `[E, I]` for an ungated activation.
        down_bias: `[E, H]`, added before the routing weight is applied.
        config: Forces the kernels' tiling. By default it is chosen from the shape and the GPU.

    Returns:
        `[..., H]` in x's dtype, or under autocast in autocast's.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    experts, dtype = check_call(
        x, expert_indices, expert_weights, gate_up, down, activation, interleaved, gate_up_bias, down_bias, config
    )
    rows = flattened(x, expert_indices, expert_weights)
    return shaped_like(x, apply_experts(*rows, experts, config or _AUTOMATIC, dtype))


def check_call(
    x: Tensor, expert_indices: Tensor, expert_weights: Tensor, gate_up: Tensor | tuple[Tensor, Tensor], down: Tensor,
    activation: str | Activation, interleaved: bool, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    config: MoEConfig | None,
) -> tuple[Experts, torch.dtype]:  # fmt: skip
    """Refuse what `fused_moe` cannot take. Return the experts, and the dtype to compute in."""
    if isinstance(gate_up, (tuple, list)):
        if len(gate_up) != 2:
            raise ValueError(f"gate_up must be one tensor or a (gate, up) pair, got {len(gate_up)} items")
        matrices = {"gate_up[0]": gate_up[0], "gate_up[1]": gate_up[1]}
        first, second = gate_up
    else:
        matrices = {"gate_up": gate_up}
        first, second = gate_up, None
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    parameters = {**matrices, "down": down, **{name: bias for name, bias in biases.items() if bias is not None}}
    check_flag("interleaved", interleaved)
    if config is not None and not isinstance(config, MoEConfig):
        raise TypeError(f"config must be a sparsemesh.MoEConfig or None, got {type(config).__name__}")
    experts = Experts(first, second, down, gate_up_bias, down_bias, as_activation(activation), interleaved)

    check_tensor("x", x)
    check_integers("expert_indices", expert_indices, x.device)
    for name, tensor in {"expert_weights": expert_weights, **parameters}.items():
        check_tensor(name, tensor, x.device)
    dtype = _check_dtypes(x, expert_weights, parameters)
    _check_parameter_shapes(experts, parameters)
    _check_token_shapes(x, expert_indices, expert_weights, down.shape[1])
    if (slots := expert_indices.numel()) > MAX_SLOTS:
        raise ValueError(f"expert_indices has {slots} entries, and the limit is 2**30: split the batch")
    if down.shape[0] > _MAX_EXPERTS:
        raise ValueError(f"down has {down.shape[0]} experts, and the limit is 2**19: split the layer")
    return experts, dtype


def flattened(x: Tensor, indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three with one row for each token."""
    if x.dim() == 2:
        return x, indices, weights
    tokens, top_k = math.prod(x.shape[:-1]), indices.shape[-1]
    return x.reshape(tokens, x.shape[-1]), indices.reshape(tokens, top_k), weights.reshape(tokens, top_k)


def shaped_like(x: Tensor, out: Tensor) -> Tensor:
    """Rows in x's shape. It is not a view: FSDP2 loses its hook on a view that the model adds to in place."""
    reshaped: Tensor = out if x.dim() == 2 else torch.ops.aten._unsafe_view(out, x.shape)
    return reshaped


def _check_dtypes(x: Tensor, weights: Tensor, parameters: dict[str, Tensor]) -> torch.dtype:
    """Return the dtype to compute in."""
    if x.dtype not in FLOATS:
        raise TypeError(f"x must be bfloat16, float16, float32 or float64, got {x.dtype}: cast it")
    autocast = x.dtype != torch.float64 and is_autocasting(x.device)
    allowed = FLOATS[:3] if autocast else (x.dtype,)
    expected = "bfloat16, float16 or float32 under autocast" if autocast else f"{x.dtype} like x"
    for name, tensor in parameters.items():
        if tensor.dtype not in allowed:
            raise TypeError(f"{name} must be {expected}, got {tensor.dtype}: cast it, or use torch.autocast")
    if weights.dtype not in (*allowed, torch.float32):
        raise TypeError(f"expert_weights must be {expected}, or float32; got {weights.dtype}")
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def _check_parameter_shapes(experts: Experts, parameters: dict[str, Tensor]) -> None:
    activation, pair = experts.activation, experts.up is not None
    if experts.down.dim() != 3 or experts.down.numel() == 0:
        raise ValueError(f"down must be [E, H, I] with no size zero, got {list(experts.down.shape)}")
    if pair and not activation.gated:
        raise ValueError(f"gate_up must be one [E, I, H] tensor for the ungated activation {activation.kind!r}")
    if experts.interleaved and (pair or not activation.gated):
        raise ValueError("interleaved=True needs gate_up as one [E, 2I, H] tensor, and a gated activation")
    count, model_width, expert_width = experts.down.shape
    both = "2I" if activation.gated else "I"
    shapes = {
        "gate_up": (f"[E, {both}, H]", (count, experts.pre_width, model_width)),
        "gate_up[0]": ("[E, I, H]", (count, expert_width, model_width)),
        "gate_up[1]": ("[E, I, H]", (count, expert_width, model_width)),
        "gate_up_bias": (f"[E, {both}]", (count, experts.pre_width)),
        "down_bias": ("[E, H]", (count, model_width)),
    }
    for name, (pattern, shape) in shapes.items():
        if name in parameters and parameters[name].shape != shape:
            raise ValueError(
                f"{name} must be {pattern} = {list(shape)} for activation {activation.kind!r} and down [E, H, I] = "
                f"{list(experts.down.shape)}, got {list(parameters[name].shape)}; pass a transposed matrix as `.mT`"
            )


def _check_token_shapes(x: Tensor, indices: Tensor, weights: Tensor, model_width: int) -> None:
    if x.dim() == 0 or x.shape[-1] != model_width:
        raise ValueError(f"x must be [..., H] with H = {model_width} as in down [E, H, I], got {list(x.shape)}")
    if indices.dim() == 0 or indices.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expert_indices must be [..., K] with x's leading sizes {list(x.shape[:-1])}, got {list(indices.shape)}"
        )
    if weights.shape != indices.shape:
        raise ValueError(
            f"expert_weights must have expert_indices' shape, {list(indices.shape)}, got {list(weights.shape)}"
        )
