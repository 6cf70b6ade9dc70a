"""The matrix of `kv_b_proj`, which sparse attention applies to the queries and the outputs, and never to the keys.

A module that is more than a plain weight is called on the identity. That gives its matrix, with gradients, wherever
and however it keeps it. It is right only for a linear map, so only those that are known to be one are accepted.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from sparsemesh.hf.sparse.wrappers import has_other_forward, is_tensor_parallel

_QUANTIZED = ("bitsandbytes.nn.modules.Linear4bit", "bitsandbytes.nn.modules.Linear8bitLt")
_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit", "peft.tuners.lora.bnb.Linear8bitLt")


def matrix_of(projection: Any, like: Tensor, width: int) -> Tensor:
    """`[this rank's outputs, width]`."""
    if _is_plain(projection):
        weight: Tensor = projection.weight
        return weight
    columns: Tensor = projection(torch.eye(width, dtype=like.dtype, device=like.device)[None])[0]
    return columns.mT.contiguous()


def _is_plain(projection: Any) -> bool:
    if type(projection).forward is not nn.Linear.forward or isinstance(projection, FSDPModule):
        return False
    is_offloaded = hasattr(projection, "_hf_hook") and projection.weight.is_meta
    return not (is_offloaded or is_tensor_parallel(projection))


def check_absorbable(projection: Any, *, is_running: bool) -> None:
    """Raise ValueError unless it is a linear map. Dropout matters only in a call."""
    if cause := _obstacle(projection):
        raise ValueError(
            f"kv_b_proj {cause}, but sparse attention needs it as one matrix: keep it an nn.Linear with at most LoRA "
            "or DoRA, by merging the adapter or leaving kv_b_proj out of what is adapted, hooked or quantized"
        )
    if is_running and _drops(projection):
        raise ValueError(
            "lora_dropout gives each token its own kv_b_proj, but sparse attention needs one matrix: set "
            'lora_dropout=0.0, or give LoraConfig exclude_modules=["kv_b_proj"]'
        )


def is_lora(module: nn.Module) -> bool:
    """Whether it is PEFT's layer around a linear one."""
    return _name(module) in _LORA


def _name(module: nn.Module) -> str:
    kind = next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))
    return f"{kind.__module__}.{kind.__name__}"


def _obstacle(module: Any) -> str:
    is_unit = isinstance(module, FSDPModule)  # FSDP2 has one hook of each kind.
    if len(module._forward_pre_hooks) > is_unit or len(module._forward_hooks) > is_unit or has_other_forward(module):
        return "has hooks"
    name = _name(module)
    if is_lora(module):
        return _adapter_obstacle(module) or _obstacle(module.base_layer)
    if name not in _QUANTIZED and type(module).forward is not nn.Linear.forward:
        return f"is a {name}"
    if module.bias is not None:
        return "has a bias"
    # A layer's FSDP2 has gathered its weights by the time that it runs.
    is_packed = hasattr(module.weight, "__tensor_flatten__") and not hasattr(module.weight, "placements")
    return f"has a weight of type {type(module.weight).__name__}" if is_packed else ""


def _adapter_obstacle(layer: Any) -> str:
    for adapter in layer.active_adapters:
        if adapter in layer.lora_variant and type(layer.lora_variant[adapter]).__name__ != "DoraLinearVariant":
            return f"has an adapter with {type(layer.lora_variant[adapter]).__name__}"
        if adapter in layer.lora_B and layer.lora_bias[adapter]:
            return "has an adapter with lora_bias"
    return ""


def _drops(module: Any) -> bool:
    if not is_lora(module) or module.disable_adapters or module.merged:
        return False
    active = [module.lora_dropout[name] for name in module.active_adapters if name in module.lora_dropout]
    return any(each.training and not isinstance(each, nn.Identity) and each.p > 0 for each in active)
