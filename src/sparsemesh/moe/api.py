"""`fused_moe`: its documentation and its argument checks."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import FLOATS, check_flag, check_integers, check_tensor, is_autocasting
from sparsemesh.moe import autograd  # noqa: F401 (it gives the operator its derivative)
from sparsemesh.moe.activation import Activation, as_activation
from sparsemesh.moe.configs import MoEConfig, to_numbers
from sparsemesh.moe.lora import MAX_RANK, LoRA, scales_of
from sparsemesh.moe.operators import moe_forward
from sparsemesh.moe.weights import TENSORS, ExpertMatrix, Experts

MAX_SLOTS = 2**30
"""The most (token, choice) pairs in one call: what a TMA descriptor of ragged rows can address."""
_MAX_EXPERTS = 2**19
"""The sort packs an expert, its chunk and a place among 256 slots into 31 bits."""
_NAMES = tuple(f"lora.{name}" if name in LoRA._fields else name.removesuffix("_values") for name in TENSORS)
_NAMES_WITH_A_PAIR = tuple({"gate_up": "gate_up[0]", "gate_up_second": "gate_up[1]"}.get(name, name) for name in _NAMES)
_SHAPES = {
    "gate_up": ("E", "2I", "H"),
    "gate_up[0]": ("E", "I", "H"),
    "gate_up[1]": ("E", "I", "H"),
    "gate_up_bias": ("E", "2I"),
    "down": ("E", "H", "I"),
    "down_bias": ("E", "H"),
    "lora.gate_up_a": ("E", "r", "H"),
    "lora.gate_up_b": ("E", "2I", "r"),
    "lora.down_a": ("E", "r", "I"),
    "lora.down_b": ("E", "H", "r"),
}
_REQUIRED = ("gate_up", "gate_up[0]", "down")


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
    lora: LoRA | None = None,
    config: MoEConfig | None = None,
) -> Tensor:
    """For each token, the weighted sum over its K experts of `down(activation(gate(x), up(x)))`.

    No token is dropped, results repeat bitwise, and on a GPU nothing waits for the host. Gradients reach `x`,
    `expert_weights`, the matrices, the biases and LoRA's factors.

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
        lora: Low-rank adapters on the matrices. No tensor of the experts' size is made for them.
        config: Forces the kernels' tiling. By default it is chosen from the shape and the GPU.

    Returns:
        `[..., H]` in x's dtype, or under autocast in autocast's.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    experts = as_experts(gate_up, down, activation, interleaved, gate_up_bias, down_bias, lora)
    dtype = check_call(x, expert_indices, expert_weights, experts, config)
    rows = flattened(x, expert_indices, expert_weights)
    out, *_ = moe_forward(*rows, *config_numbers(config), dtype, False, *experts.flatten())
    return shaped_like(x, out)


def as_experts(
    gate_up: Tensor | tuple[Tensor, Tensor], down: Tensor, activation: str | Activation = "swiglu",
    interleaved: bool = False, gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
    lora: LoRA | None = None,
) -> Experts[Tensor]:  # fmt: skip
    """From `fused_moe`'s arguments. `check_call` checks the tensors."""
    if isinstance(gate_up, (tuple, list)):
        if len(gate_up) != 2:
            raise ValueError(f"gate_up must be one tensor or a (gate, up) pair, got {len(gate_up)} items")
        first, second = gate_up
        check_tensor("gate_up[1]", second)
    else:
        first, second = gate_up, None
    check_flag("interleaved", interleaved)
    factors: tuple[Any, Any] = (), ()
    if lora is not None:
        if not isinstance(lora, LoRA):
            raise TypeError(f"lora must be a sparsemesh.LoRA or None, got {type(lora).__name__}")
        factors = (lora.gate_up_a, lora.gate_up_b), (lora.down_a, lora.down_b)
    matrices = ExpertMatrix(first, second, gate_up_bias, *factors[0]), ExpertMatrix(down, None, down_bias, *factors[1])
    return Experts(*matrices, as_activation(activation), interleaved, None if lora is None else scales_of(lora))


def argument_names(experts: Experts[Tensor]) -> tuple[str, ...]:
    """What the user calls each of `experts.tensors`."""
    return _NAMES if experts.gate_up.second is None else _NAMES_WITH_A_PAIR


def check_call(
    x: Tensor, expert_indices: Tensor, expert_weights: Tensor, experts: Experts[Tensor], config: MoEConfig | None
) -> torch.dtype:
    """Refuse what `fused_moe` cannot take. Return the dtype to compute in."""
    if config is not None and not isinstance(config, MoEConfig):
        raise TypeError(f"config must be a sparsemesh.MoEConfig or None, got {type(config).__name__}")
    named = zip(argument_names(experts), experts.tensors, strict=True)
    parameters: dict[str, Any] = {name: each for name, each in named if each is not None or name in _REQUIRED}
    check_tensor("x", x)
    check_integers("expert_indices", expert_indices, device := x.device)
    check_tensor("expert_weights", expert_weights, device)
    for name, tensor in parameters.items():
        check_tensor(name, tensor, device)
    dtype = _check_dtypes(x, expert_weights, parameters)
    _check_parameter_shapes(experts, parameters)
    count, model_width, _ = experts.sizes
    _check_token_shapes(x, expert_indices, expert_weights, model_width)
    if (slots := expert_indices.numel()) > MAX_SLOTS:
        raise ValueError(f"expert_indices has {slots} entries, and the limit is 2**30: split the batch")
    if count > _MAX_EXPERTS:
        raise ValueError(f"down has {count} experts, and the limit is 2**19: split the layer")
    return dtype


def config_numbers(config: MoEConfig | None) -> tuple[list[int], list[int]]:
    """Forward's and backward's, as operators take them."""
    return ([], []) if config is None else (to_numbers(config.forward), to_numbers(config.backward))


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

    def expected() -> str:
        return "bfloat16, float16 or float32 under autocast" if autocast else f"{x.dtype} like x"

    for name, tensor in parameters.items():
        if tensor.dtype in allowed or (name.startswith("lora.") and tensor.dtype in FLOATS[:3]):
            continue
        if name.startswith("lora."):
            raise TypeError(f"{name} must be bfloat16, float16 or float32, got {tensor.dtype}: cast it")
        raise TypeError(f"{name} must be {expected()}, got {tensor.dtype}: cast it, or use torch.autocast")
    if weights.dtype not in allowed and weights.dtype != torch.float32:
        raise TypeError(f"expert_weights must be {expected()}, or float32; got {weights.dtype}")
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def _check_parameter_shapes(experts: Experts[Tensor], parameters: dict[str, Tensor]) -> None:
    activation, pair, down = experts.activation, experts.gate_up.second is not None, experts.down.values
    if down.dim() != 3 or down.numel() == 0:
        raise ValueError(f"down must be [E, H, I] with no size zero, got {list(down.shape)}")
    if pair and not activation.gated:
        raise ValueError(f"gate_up must be one [E, I, H] tensor for the ungated activation {activation.kind!r}")
    if experts.interleaved and (pair or not activation.gated):
        raise ValueError("interleaved=True needs gate_up as one [E, 2I, H] tensor, and a gated activation")
    count, model_width, expert_width = down.shape
    sizes = {"E": count, "H": model_width, "I": expert_width, "2I": expert_width * (1 + activation.gated)}
    for name, tensor in parameters.items():
        if name.startswith("lora."):
            sizes["r"] = _rank(name[:-1], parameters)
        if tensor.shape != tuple(shape := [sizes[each] for each in _SHAPES[name]]):
            pattern = ", ".join(each if activation.gated else each.removeprefix("2") for each in _SHAPES[name])
            raise ValueError(
                f"{name} must be [{pattern}] = {shape} for activation {activation.kind!r} and down [E, H, I] = "
                f"{list(down.shape)}, got {list(tensor.shape)}; pass a transposed matrix as `.mT`"
            )


def _rank(prefix: str, parameters: dict[str, Tensor]) -> int:
    """That of the pair of factors whose names begin so."""
    for name, other in (("a", "b"), ("b", "a")):
        if prefix + name not in parameters:
            raise ValueError(f"{prefix}{name} is None, and {prefix}{other} is not; give both factors, or neither")
    shape = list(parameters[f"{prefix}a"].shape)
    if len(shape) != 3 or not 1 <= shape[1] <= MAX_RANK:
        pattern = ", ".join(_SHAPES[f"{prefix}a"])
        raise ValueError(f"{prefix}a must be [{pattern}] with a rank r from 1 to {MAX_RANK}, got {shape}")
    return shape[1]


def _check_token_shapes(x: Tensor, indices: Tensor, weights: Tensor, model_width: int) -> None:
    shape, slots = tuple(x.shape), tuple(indices.shape)
    if not shape or shape[-1] != model_width:
        raise ValueError(f"x must be [..., H] with H = {model_width} as in down [E, H, I], got {list(x.shape)}")
    if not slots or slots[:-1] != shape[:-1]:
        raise ValueError(
            f"expert_indices must be [..., K] with x's leading sizes {list(x.shape[:-1])}, got {list(indices.shape)}"
        )
    if weights.shape != slots:
        raise ValueError(
            f"expert_weights must have expert_indices' shape, {list(indices.shape)}, got {list(weights.shape)}"
        )
