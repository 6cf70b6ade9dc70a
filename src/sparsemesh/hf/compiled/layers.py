"""Giving a model's decoder layers a `forward` that runs compiled graphs.

A layer keeps its state and its name, and becomes a subclass. So gradient checkpointing, FSDP2 and the layer's own hooks
stay outside the graph, whether they come before or after, and the checkpoint's keys stay as they are.
"""

from collections.abc import Iterator
from functools import cache, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from sparsemesh.hf.compiled.graphs import Graphs
from sparsemesh.hf.compiled.outputs import hand_over, install_hooks, recordable, wants_attentions
from sparsemesh.hf.experts.forward import experts_of

_GRAPHS = "_sparsemesh_graphs"


def compile_layers(model: nn.Module) -> None:
    """Compile each decoder layer at its first call, whichever experts it runs. Doing so again changes nothing."""
    shared: dict[tuple[type, ...], Graphs] = {}
    for decoder, layers in _stacks(model, model):
        if _before_decoder not in decoder._forward_pre_hooks.values():
            decoder.register_forward_pre_hook(_before_decoder, with_kwargs=True)
        for layer in layers:
            if _GRAPHS not in vars(layer):
                kind = tuple(map(type, layer.modules()))
                vars(layer)[_GRAPHS] = shared.setdefault(kind, Graphs(type(layer).__name__, recordable(decoder)))
                stock: Any = type(layer)
                layer.__class__ = _compiled(stock)
                if hasattr(layer, "_old_forward"):  # accelerate's device_map keeps the method that it wrapped.
                    vars(layer)["_old_forward"] = MethodType(type(layer).forward, layer)


def _stacks(module: nn.Module, decoder: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Each list of layers that has experts in it, with the model that runs it. A vision tower has none."""
    if isinstance(module, nn.ModuleList) and experts_of(module):
        yield decoder, list(module)
        return
    for child in module.children():
        yield from _stacks(child, module if isinstance(module, PreTrainedModel) else decoder)


@cache
def _compiled(stock: Any) -> type[nn.Module]:
    @wraps(stock.forward)
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _forward(stock.forward, layer, args, kwargs)

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (stock,), layer.__getstate__()

    return type(stock.__name__, (stock,), {"forward": forward, "__reduce_ex__": reduce, "__module__": stock.__module__})


def _new_layer(stock: Any) -> nn.Module:
    """For pickle, which would find the stock class under the subclass's name."""
    return object.__new__(_compiled(stock))


def _before_decoder(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Configs turn `use_cache` on, so a training step would fill a KV cache that nothing reads."""
    if torch.compiler.is_compiling() or not decoder.training:
        return None
    if getattr(decoder, "gradient_checkpointing", False):
        install_hooks(decoder)
    if torch.is_grad_enabled() and len(args) < 4 and kwargs.get("use_cache") is None and not _has_cache(args, kwargs):
        return args, kwargs | {"use_cache": False}
    return None


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(each, Cache) for each in (*args, *kwargs.values()))


def _forward(stock: Any, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or _has_cache(args, kwargs) or wants_attentions() or not args:
        return stock(layer, *args, **kwargs)
    graphs: Graphs = vars(layer)[_GRAPHS]
    out, recorded = graphs.run(stock, layer, args, kwargs)
    hand_over(recorded)
    return out
