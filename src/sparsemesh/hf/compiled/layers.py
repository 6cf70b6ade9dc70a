"""Giving a model's decoder layers a `forward` that runs compiled graphs.

A layer keeps its state and its name, and becomes a subclass. So FSDP2 and the layer's own hooks stay outside the graph,
whether they come before or after, and the checkpoint's keys stay as they are.
"""

import inspect
from collections.abc import Iterator
from functools import cache, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.compiled import checkpoints
from sparsemesh.hf.compiled.calls import has_cache, run_layer
from sparsemesh.hf.compiled.graphs import Forward, Graphs
from sparsemesh.hf.compiled.outputs import install_hooks, recordable
from sparsemesh.hf.experts.forward import experts_of

_GRAPHS = "_sparsemesh_graphs"
_FOR_THE_MODEL = {"num_items_in_batch", "shift_labels", "output_hidden_states", "output_router_logits", "return_dict"}
"""Keywords that a model hands down to layers that do not name them. Each set of them would take a graph."""


def compile_layers(model: nn.Module) -> None:
    """Compile each decoder layer at its first call, whichever experts it runs. Doing so again changes nothing."""
    shared: dict[tuple[type, ...], Graphs] = {}
    if not (stacks := list(_stacks(model, model))):
        warn_once(f"{type(model).__name__} has no list of layers with experts in it, so nothing is compiled")
    for decoder, layers in stacks:
        if _before_decoder not in decoder._forward_pre_hooks.values():
            decoder.register_forward_pre_hook(_before_decoder, with_kwargs=True)
        for layer in layers:
            if _GRAPHS not in vars(layer):
                kind = tuple(map(type, layer.modules()))
                _convert(layer, shared.setdefault(kind, Graphs(type(layer).__name__, recordable(decoder))))


def _stacks(module: nn.Module, decoder: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Each list of layers that has experts in it, with the model that runs it. A vision tower has none."""
    if isinstance(module, nn.ModuleList) and experts_of(module):
        yield decoder, [layer for each in module for layer in _unwrapped(each) or [each]]
        return
    for child in module.children():
        yield from _stacks(child, module if isinstance(module, PreTrainedModel) else decoder)


def _unwrapped(module: nn.Module) -> list[nn.Module]:
    """The layers inside a wrapper, such as torch's for checkpointing."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in _unwrapped(child)]


def _convert(layer: Any, graphs: Graphs) -> None:
    own = vars(layer)
    name = "_old_forward" if "_old_forward" in own else "forward"  # accelerate's device_map keeps what it wrapped.
    if name in own and getattr(own[name], "__func__", None) is not type(layer).forward:
        graphs.warn("its forward has been replaced; patch the model first")
        return
    own[_GRAPHS], layer.__class__ = graphs, _subclass(layer.__class__)
    if checkpoints.NAME in own:
        setattr(layer, checkpoints.NAME, own.pop(checkpoints.NAME))
    if name in own:
        own[name] = MethodType(type(layer).forward, layer)


def _without_checkpointing(forward: Any) -> Forward:
    """Later releases of transformers checkpoint in a wrapper of each class's `forward`, and so of the subclass's."""
    while forward.__code__.co_name == "forward_with_checkpointing":
        forward = forward.__wrapped__
    inner: Forward = forward
    return inner


@cache
def _subclass(stock: Any) -> type[nn.Module]:
    inner = _without_checkpointing(stock.forward)
    unread = _FOR_THE_MODEL - inspect.signature(inner).parameters.keys()

    @wraps(inner)
    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The whole model is being compiled or exported, as `generate` may do.
            return inner(layer, *args, **kwargs)
        kwargs = {name: each for name, each in kwargs.items() if name not in unread}
        return run_layer(vars(layer)[_GRAPHS], inner, layer, args, kwargs)

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (stock,), layer.__getstate__()

    members: dict[str, Any] = {"forward": forward, "__reduce_ex__": reduce, "__module__": stock.__module__}
    if issubclass(stock, GradientCheckpointingLayer):
        members[checkpoints.NAME] = checkpoints.FUNCTION
    return type(stock.__name__, (stock,), members)


def _new_layer(stock: Any) -> nn.Module:
    """For pickle, which would find the stock class under the subclass's name."""
    return object.__new__(_subclass(stock))


@cache
def _place_of_use_cache(forward: Forward) -> int:
    """Among the positional arguments after `self`. Negative if it has none of that name."""
    names = list(inspect.signature(forward).parameters)
    return names.index("use_cache") - 1 if "use_cache" in names else -1


def _before_decoder(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Configs turn `use_cache` on, so a training step would fill a KV cache that nothing reads."""
    if torch.compiler.is_compiling():
        return None
    if getattr(decoder, "gradient_checkpointing", False):
        install_hooks(decoder)
    is_unsaid = kwargs.get("use_cache") is None and len(args) <= _place_of_use_cache(type(decoder).forward)
    if decoder.training and torch.is_grad_enabled() and is_unsaid and not has_cache(args, kwargs):
        return args, kwargs | {"use_cache": False}
    return None
