"""The checks of `fused_moe`'s arguments."""

import re
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import FLOATS, check_flag, check_integers, check_tensor, is_autocasting
from sparsemesh.moe.configs import MoEConfig
from sparsemesh.moe.lora import MAX_RANK, LoRA
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS
from sparsemesh.moe.quantized.weight import Matrix, QuantizedWeight
from sparsemesh.moe.weights import TENSORS, Experts

MAX_SLOTS = 2**30
"""The most (token, choice) pairs in one call: what a TMA descriptor of ragged rows can address."""
_MAX_EXPERTS = 2**19
"""The sort packs an expert, its chunk and a place among 256 slots into 31 bits."""
_NAMES = tuple(
    f"lora.{name}" if name in LoRA._fields else name.removesuffix("_values").replace("_scales", ".scales")
    for name in TENSORS
)
_NAMES_WITH_A_PAIR = tuple(
    name if name == "gate_up_bias" else re.sub("^gate_up", "gate_up[0]", name).replace("[0]_second", "[1]")
    for name in _NAMES
)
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
_passed: dict[object, torch.dtype] = {}
"""The signatures of recent calls that were in order."""


def check_pair(gate: Matrix, up: Matrix) -> None:
    """One kernel reads both, so they are in one format."""
    if not isinstance(gate, QuantizedWeight) and not isinstance(up, QuantizedWeight):
        return check_tensor("gate_up[1]", up)
    first, second = (
        f"{each.format} {list(each.shape)} in blocks of {each.block} with {each.scales.dtype} scales"
        if isinstance(each, QuantizedWeight)
        else f"a {type(each).__name__}"
        for each in (gate, up)
    )
    if first != second:
        raise ValueError(f"gate_up[0] is {first}, and gate_up[1] is {second}; quantize both alike, or neither")


def check_fp8(fp8: bool, **matrices: Matrix) -> None:
    """Only some weights can meet FP8 activations in an MMA."""
    check_flag("fp8", fp8)
    for name, each in matrices.items():
        found = each.format if isinstance(each, QuantizedWeight) else "not quantized"
        if fp8 and found not in WEIGHT_FORMATS:
            raise ValueError(
                f"fp8=True needs both matrices in {' or '.join(WEIGHT_FORMATS)}, and {name} is {found}; "
                f"pass sparsemesh.quantize({name}, 'fp8') of 16-bit weights, or a QuantizedWeight of a checkpoint's "
                "codes and scales, or leave fp8 out"
            )


def argument_names(experts: Experts[Tensor]) -> tuple[str, ...]:
    """What the user calls each of `experts.tensors`."""
    return _NAMES if experts.gate_up.second is None else _NAMES_WITH_A_PAIR


def check_call(
    x: Tensor, expert_indices: Tensor, expert_weights: Tensor, experts: Experts[Tensor], config: MoEConfig | None
) -> torch.dtype:
    """Refuse what `fused_moe` cannot take. Return the dtype to compute in."""
    if config is not None and not isinstance(config, MoEConfig):
        raise TypeError(f"config must be a sparsemesh.MoEConfig or None, got {type(config).__name__}")
    arguments = x, expert_indices, expert_weights, experts
    if torch.compiler.is_compiling():
        return _check_tensors(*arguments)
    try:
        dtype = _passed.get(signature := _signature(*arguments))
    except (AttributeError, TypeError):  # Something is no tensor, or has symbolic sizes.
        return _check_tensors(*arguments)
    if dtype is None:
        if len(_passed) > 4096:
            _passed.clear()
        dtype = _passed[signature] = _check_tensors(*arguments)
    return dtype


def _signature(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor]) -> object:
    """All that `_check_tensors` reads."""
    tensors = x, indices, weights, *experts.gate_up, *experts.down
    described = [t if t is None else (type(t), t.shape, t.dtype, t.device, t.requires_grad) for t in tensors]
    autocast = is_autocasting(device := x.device) and torch.get_autocast_dtype(device.type)
    return *described, experts.activation.kind, experts.interleaved, experts.columns, autocast, torch.is_grad_enabled()


def _check_tensors(x: Tensor, expert_indices: Tensor, expert_weights: Tensor, experts: Experts[Tensor]) -> torch.dtype:
    named = zip(argument_names(experts), experts.tensors, strict=True)
    parameters: dict[str, Any] = {name: each for name, each in named if each is not None or name in _REQUIRED}
    check_tensor("x", x)
    check_integers("expert_indices", expert_indices, device := x.device)
    check_tensor("expert_weights", expert_weights, device)
    for name, tensor in parameters.items():
        check_tensor(name, tensor, device)
    shapes = {name: tensor.shape for name, tensor in parameters.items()}
    if experts.columns is not None:
        _set_quantized_apart(experts.columns, parameters, shapes)
    dtype = _check_dtypes(x, expert_weights, parameters)
    _check_parameter_shapes(experts, shapes)
    count, model_width, _ = experts.sizes
    _check_token_shapes(x, expert_indices, expert_weights, model_width)
    if (slots := expert_indices.numel()) > MAX_SLOTS:
        raise ValueError(f"expert_indices has {slots} entries, and the limit is 2**30: split the batch")
    if count > _MAX_EXPERTS:
        raise ValueError(f"down has {count} experts, and the limit is 2**19: split the layer")
    return dtype


def _set_quantized_apart(columns: tuple[int, ...], parameters: dict[str, Tensor], shapes: dict[str, Any]) -> None:
    """Take their data and scales out of `parameters`, and give `shapes` those of their weights instead."""
    for name in ("gate_up", "gate_up[0]", "gate_up[1]", "down"):
        if (scales := parameters.pop(f"{name}.scales", None)) is None:
            continue
        data = parameters.pop(name)
        if torch.is_grad_enabled() and (data.requires_grad or scales.requires_grad):
            raise ValueError(
                f"{name} is quantized and so gets no gradient, but its data or scales require one; "
                "call .requires_grad_(False) on both, and train lora= instead"
            )
        del shapes[f"{name}.scales"]
        shapes[name] = (data.shape[0], data.shape[1], columns[1 if name == "down" else 0])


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
        cure = "cast it, or use torch.autocast" if tensor.dtype in FLOATS else "wrap it in a sparsemesh.QuantizedWeight"
        raise TypeError(f"{name} must be {expected()}, got {tensor.dtype}: {cure}")
    if weights.dtype not in allowed and weights.dtype != torch.float32:
        raise TypeError(f"expert_weights must be {expected()}, or float32; got {weights.dtype}")
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def _check_parameter_shapes(experts: Experts[Tensor], shapes: dict[str, Any]) -> None:
    activation, pair, down = experts.activation, experts.gate_up.second is not None, shapes["down"]
    if len(down) != 3 or not (down[0] and down[1] and down[2]):
        raise ValueError(f"down must be [E, H, I] with no size zero, got {list(down)}")
    if pair and not activation.gated:
        raise ValueError(f"gate_up must be one [E, I, H] tensor for the ungated activation {activation.kind!r}")
    if experts.interleaved and (pair or not activation.gated):
        raise ValueError("interleaved=True needs gate_up as one [E, 2I, H] tensor, and a gated activation")
    count, model_width, expert_width = down
    sizes = {"E": count, "H": model_width, "I": expert_width, "2I": expert_width * (1 + activation.gated)}
    for name, given in shapes.items():
        if name.startswith("lora."):
            sizes["r"] = _rank(name[:-1], shapes)
        if given != tuple(shape := [sizes[each] for each in _SHAPES[name]]):
            pattern = ", ".join(each if activation.gated else each.removeprefix("2") for each in _SHAPES[name])
            raise ValueError(
                f"{name} must be [{pattern}] = {shape} for activation {activation.kind!r} and down [E, H, I] = "
                f"{list(down)}, got {list(given)}; pass a transposed matrix as `.mT`"
            )


def _rank(prefix: str, shapes: dict[str, Any]) -> int:
    """That of the pair of factors whose names begin so."""
    for name, other in (("a", "b"), ("b", "a")):
        if prefix + name not in shapes:
            raise ValueError(f"{prefix}{name} is None, and {prefix}{other} is not; give both factors, or neither")
    shape: list[int] = list(shapes[f"{prefix}a"])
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
