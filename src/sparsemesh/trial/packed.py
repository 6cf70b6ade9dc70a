"""Models whose experts are quantized: making a random one, and making stock's equal of any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparsemesh.hf.experts.bypass import guard
from sparsemesh.hf.experts.forward import NAME, experts_of, matrix_names
from sparsemesh.hf.experts.packed import SCALES, Packing, matrix_of, pack, packings
from sparsemesh.hf.quantized.choice import holder_of
from sparsemesh.hf.quantized.schemes import method_of, scheme_of
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.moe.quantized.weight import QuantizedWeight

Shape = tuple[int, int, int]


def check_format(format: str | None, fp8: bool = False) -> None:
    """Of `--quantize`, and whether `--fp8` suits it."""
    if format not in (None, *FORMATS):
        raise ValueError(f"--quantize must be one of {', '.join(FORMATS)}; got {format!r}")
    if fp8 and format not in WEIGHT_FORMATS:
        raise ValueError(f"--fp8 needs --quantize {' or '.join(WEIGHT_FORMATS)}")


def shapes_of(model: Any) -> dict[tuple[Any, str], Shape]:
    """`[E, N, K]` of each matrix of a model that is not packed, by its module and name."""
    return {
        (module, name): tuple((getattr(module, name).mT if module.is_transposed else getattr(module, name)).shape)
        for module in experts_of(model)
        for name in matrix_names(module)
    }


def stored_format(config: Any) -> str | None:
    """That of a checkpoint's experts, if it is quantized. Raises ValueError unless they can stay so."""
    holder = holder_of(config)
    if not (settings := getattr(holder, "quantization_config", None)):
        return None
    try:
        format = scheme_of(settings).format
    except ValueError as error:
        raise ValueError(
            f"--model: its {method_of(settings)} experts cannot run packed, since {str(error).partition(';')[0]}; "
            "give the checkpoint in 16 bits, with --quantize FORMAT"
        ) from error
    # DeepSeek-V4 names the format of its other weights.
    return "mxfp4" if settings.get("expert_dtype", getattr(holder, "expert_dtype", None)) == "fp4" else format


def rounded_normal(format: str, deviation: float, device: torch.device, shape: Shape) -> QuantizedWeight:
    """What transformers would draw for a matrix, quantized."""
    return quantize(torch.empty(shape, device=device).normal_(0, deviation), format)


def fill_packed(shell: Any, device: torch.device, draw: Callable[[Shape], QuantizedWeight]) -> Any:
    """Give a model on the meta device random weights. Its experts are packed, and never exist in 16 bits."""
    shapes = shapes_of(shell)
    for module, name in shapes:
        setattr(module, name, nn.Parameter(getattr(module, name).new_empty(0, 0, 0)))
    shell.set_experts_implementation(NAME)
    torch.manual_seed(0)
    shell.to_empty(device=device).init_weights()
    for (module, name), shape in shapes.items():
        weight = draw(shape)
        packing = Packing(weight.format, shape, weight.data.dtype, weight.scales.dtype)
        pack(module, name, packing, weight.data, weight.scales)
        guard(module)
    return shell


def packed_bytes(model: Any) -> int:
    """Of the experts' codes and scales."""
    return sum(
        getattr(each, name + end).nbytes
        for each in experts_of(model)
        for name in packings(each)
        for end in ("", SCALES)
    )


def unpack(model: Any) -> None:
    """Put the values that the codes stand for in their place, still frozen, and hand the experts to transformers."""
    for module in experts_of(model):
        for name in list(packings(module)):
            found = matrix_of(module, name, is_spread=False)
            parts = [found] if isinstance(found, QuantizedWeight) else found
            whole = torch.cat([each.dequantize(module.unpacked_like.dtype) for each in parts], 1)
            whole = whole.mT.contiguous() if module.is_transposed else whole
            setattr(module, name, nn.Parameter(whole, requires_grad=False))
            delattr(module, name + SCALES)
            del module.packings[name]
    model.set_experts_implementation(model.get_correct_experts_implementation(None))
