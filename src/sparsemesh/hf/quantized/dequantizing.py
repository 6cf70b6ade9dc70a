"""A `quantization_config` with `dequantize=True`, for a model that asks for us.

transformers leaves the casting to its dequantizers, which hand some tensors on in the checkpoint's dtype. In FP8 it
skips the scales of stacked experts, such as Qwen3-VL's, and takes their codes for the weights. It also takes a block's
size to be the matrix's over the number of scales, which is wrong where the last block is short.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import core_model_loading

from sparsemesh.hf.experts.forward import asks
from sparsemesh.hf.quantized.stored import OTHER_SCALES, STACKED_SCALES
from sparsemesh.moe.quantized.formats import FP8
from sparsemesh.moe.quantized.weight import QuantizedWeight

_SCALES = ("weight_scale_inv", *OTHER_SCALES)


def is_dequantizing(model: Any, quantizer: Any) -> bool:
    """Whether transformers' quantizer, if there is one, has such a config, and the model is such a one."""
    settings = getattr(quantizer, "quantization_config", None)
    return getattr(settings, "dequantize", False) and any(map(asks, model.modules()))


def in_own_dtype(model: nn.Module, name: str, value: Tensor) -> Tensor:
    """The value for one of the model's tensors, cast as that is."""
    path, _, leaf = name.rpartition(".")
    own = getattr(model.get_submodule(path), leaf, None)
    if isinstance(own, Tensor) and own.is_floating_point() and value.is_floating_point():
        return value.to(own.dtype)
    return value


def _widen(model: nn.Module, dtype_plan: dict[str, torch.dtype]) -> None:
    """The dequantizers round to the dtype of the empty tensor, and do not know of those that stay in float32."""
    tensors = model.state_dict(keep_vars=True)
    for glob, dtype in dtype_plan.items():
        is_planned = core_model_loading.build_glob_alternation([glob])[0].search
        for name, own in tensors.items():
            if is_planned(name) and own.is_floating_point():
                path, _, leaf = name.rpartition(".")
                wide = nn.Parameter(own.to(dtype)) if isinstance(own, nn.Parameter) else own.to(dtype)
                setattr(model.get_submodule(path), leaf, wide)


@contextmanager
def casting(model: nn.Module, dtype_plan: dict[str, torch.dtype]) -> Iterator[None]:
    """Meanwhile the loader gives each tensor the dtype that it would get from a checkpoint that is not quantized."""
    _widen(model, dtype_plan)
    stock = core_model_loading.set_param_for_module

    def put(whose: Any, name: str, value: Tensor, *rest: Any) -> None:
        stock(whose, name, in_own_dtype(whose, name, value), *rest)

    with mock.patch.object(core_model_loading, "set_param_for_module", put):
        yield


@dataclass
class _Stack:
    """Stands for a slice of a safetensors file in transformers' loader, which indexes it when its turn comes."""

    data: Any
    scales: Any
    dtype: torch.dtype

    def get_shape(self) -> list[int]:
        return list(self.data[...].shape)

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Tensor:
        return QuantizedWeight(self.data[...], self.scales[...].float(), FP8.name).dequantize(self.dtype)[index]


def with_stacks_scaled(state: dict[str, Any], settings: Any, dtype: torch.dtype) -> dict[str, Any]:
    """A checkpoint with each stack's weights in the place of its codes and scales."""
    state = dict(state)
    for key in list(state) if tuple(settings.weight_block_size or ()) in FP8.blocks else ():
        if key.endswith(STACKED_SCALES) and (name := key.removesuffix("_scale_inv")) in state:
            state[name] = _Stack(state[name], state.pop(key), dtype)
    return state


def with_even_blocks(state: dict[str, Any], settings: Any) -> dict[str, Any]:
    """A checkpoint in which each matrix with a short last block has the same scales, for smaller blocks that fit."""
    state, block = dict(state), tuple(settings.weight_block_size or ())
    for key in list(state) if len(block) == 2 else ():
        module, dot, leaf = key.rpartition(".")
        if leaf not in _SCALES or (name := f"{module}{dot}weight") not in state:
            continue
        if len(shape := _shape(state[name])) != 2:
            continue
        sides = list(zip(shape, block, strict=True))
        is_uneven = any(size > step and size % step for size, step in sides)
        if is_uneven and _shape(state[key]) == tuple(-(-size // step) for size, step in sides):
            scales = state[key][...]
            rows, columns = (torch.arange(0, size, gcd(size, step), device="cpu") // step for size, step in sides)
            held = scales.view(torch.uint8) if scales.itemsize == 1 else scales  # torch cannot index e8m0.
            state[key] = held[rows][:, columns].view(scales.dtype)
    return state


def _shape(stored: Any) -> tuple[int, ...]:
    return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())


def check_applied(model: Any, unexpected: Iterable[str]) -> None:
    """Raise ValueError if the loader has passed over the scales of one of the model's matrices."""
    scales = {f"{name}_scale_inv" for name, each in model.named_parameters() if each.dim() > 1}
    if skipped := scales.intersection(unexpected):
        raise ValueError(
            f"with dequantize=True, transformers would not apply the checkpoint's {min(skipped)}; "
            "leave quantization_config out to keep the experts packed, or load the 16-bit checkpoint"
        )
