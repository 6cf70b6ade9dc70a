"""How an experts module holds quantized matrices.

The module keeps its class. A matrix's parameter holds its codes, and `<name>_scales` its scales. Both are frozen
parameters, so PEFT finds them, and `device_map` and FSDP2 place them. Floats are held as their bytes, because `.to`,
mixed precision and PEFT cast every floating parameter, and no integer one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsemesh.moe.parallel.sharded import is_sharded
from sparsemesh.moe.quantized.weight import QuantizedWeight

SCALES = "_scales"


class Packing(NamedTuple):
    """What the bytes of one matrix mean."""

    format: str
    shape: tuple[int, ...]
    """`[E, N, K]` of the weights, on all ranks together."""
    data_dtype: torch.dtype
    scale_dtype: torch.dtype
    is_pair: bool = False
    """Whether the blocks start anew at the first row of up, though they do not end with the last of gate."""


def packings(module: nn.Module) -> dict[str, Packing]:
    """By the name of the matrix. Most modules have none."""
    found: dict[str, Packing] = vars(module).get("packings", {})
    return found


def has_packed(model: nn.Module) -> bool:
    """Whether any of its experts are quantized."""
    return any(map(packings, model.modules()))


def as_held(tensor: Tensor) -> Tensor:
    """A view in the dtype that a module holds it in. float16 has its own, so a state dict tells it from bfloat16."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.view(torch.int8 if tensor.dtype == torch.float16 else torch.uint8)


def pack(module: Any, name: str, packing: Packing, data: Tensor, scales: Tensor) -> None:
    """Put a quantized matrix in the place of the parameter `name`."""
    if not packings(module):
        module.packings = {}
        # It has the dtype that the matrices would have, through every cast of the model.
        module.register_buffer("unpacked_like", getattr(module, name).new_empty(0), persistent=False)
        module.register_load_state_dict_pre_hook(_before_loading)
    module.packings[name] = packing
    for key, tensor in ((name, data), (name + SCALES, scales)):
        setattr(module, key, nn.Parameter(as_held(tensor), requires_grad=False))


def _before_loading(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Take what `ExpertsQuantConfig` saves, as Trainer gives it to resume. torch would cast any float to a byte."""
    for name, packing in packings(module).items():
        data, scales = state.get(key := prefix + name), state.get(key + SCALES)
        if data is not None and data.dim() == 2 and data.dtype == packing.data_dtype:
            state[key] = as_held(data).unflatten(1, (packing.shape[1], -1))
        if scales is not None and scales.dtype == packing.scale_dtype:
            state[key + SCALES] = as_held(scales)
        for each in state.keys() & {key, key + SCALES}:
            if state[each].is_floating_point():
                raise ValueError(
                    f"state_dict has {each} in {state[each].dtype}, and the model holds it packed in "
                    f"{packing.format}; give a state_dict of such a model, or load with from_pretrained"
                )
        if scales is not None and state[key + SCALES].dtype != getattr(module, name + SCALES).dtype:
            raise ValueError(
                f"state_dict has {key}{SCALES} in another dtype than the model's {packing.scale_dtype}; "
                "load both models with the same dtype and quantization_config"
            )


def unpacked_like(module: Any, name: str) -> Tensor:
    """One element, in the shape, dtype and device that the parameter would have if it were not quantized."""
    count, rows, columns = module.packings[name].shape
    shape = (count, columns, rows) if module.is_transposed else (count, rows, columns)
    return torch.zeros((), dtype=module.unpacked_like.dtype, device=getattr(module, name).device).expand(shape)


def matrix_of(module: Any, name: str, is_spread: bool) -> QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight]:
    """This rank's experts, as `fused_moe` takes them. Nothing is copied."""
    format, (_, rows, columns), data_dtype, scale_dtype, is_pair = module.packings[name]
    data, scales = (_local(name, getattr(module, key), is_spread) for key in (name, name + SCALES))
    data, scales = data.view(data_dtype), scales.view(scale_dtype)
    if not is_pair:
        return QuantizedWeight(data, scales, format, (data.shape[0], rows, columns))
    half, grid, shape = rows // 2, scales.shape[1] // 2, (data.shape[0], rows // 2, columns)
    gate = QuantizedWeight(data[:, :half], scales[:, :grid], format, shape)
    return gate, QuantizedWeight(data[:, half:], scales[:, grid:], format, shape)


def _local(name: str, held: Any, is_spread: bool) -> Tensor:
    if held.is_floating_point():
        raise TypeError(
            f"the quantized {name} has been cast to {held.dtype}, which destroys it; load the model again, and cast "
            "only its floating parameters, as model.to does"
        )
    if not is_sharded(held):
        local: Tensor = held
    elif is_spread and held.device_mesh.ndim == 1:
        local = held.to_local()
    else:
        raise ValueError(
            f"the quantized {name} is a DTensor that is not cut by expert alone; spread it with "
            "sparsemesh.hf.parallelize, and under FSDP2 call the experts through the module that it wraps"
        )
    return local
