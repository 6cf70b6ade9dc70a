"""One call of a compiled layer: whether it runs a graph, and making it fit a graph that there is already."""

from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from sparsemesh.core.autograd_state import NO_BACKWARD, has_saved_tensor_hooks, running_backward
from sparsemesh.hf.compiled.checkpoints import claim_checkpoint
from sparsemesh.hf.compiled.graphs import Call, Forward, Graphs, Result
from sparsemesh.hf.compiled.outputs import hand_over, wants_attentions

_uncompiled: WeakSet[torch.UntypedStorage] = WeakSet()
"""The hidden states of calls that ran as they are. A checkpoint must recompute those so, though the cause is gone."""


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a KV cache is among the arguments."""
    return any(isinstance(each, Cache) for each in (*args, *kwargs.values()))


def run_layer(graphs: Graphs, forward: Forward, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `forward(layer, *args, **kwargs)` gives."""
    if not (checkpoint := claim_checkpoint()):
        return _run(graphs, forward, layer, kwargs, *args)
    is_usual = args and isinstance(args[0], Tensor) and not has_cache(args, kwargs) and not _wants_attentions(kwargs)
    # Hooks on saved tensors, as offloading has, would be given the weights too.
    is_in_graph = is_usual and not has_saved_tensor_hooks() and _is_trained(layer, args[0])
    if is_in_graph and (result := _run_graph(graphs, Call(forward, (layer, *args), kwargs, recomputes=True))):
        hand_over(result[1])
        return result[0]
    return checkpoint(partial(_run, graphs, forward, layer, kwargs), *args)


def _wants_attentions(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("output_attentions")) or wants_attentions()


def _run(graphs: Graphs, forward: Forward, layer: nn.Module, kwargs: dict[str, Any], *args: Any) -> Any:
    if has_cache(args, kwargs):
        # Each layer has its own place in the cache, so each would need its own graph.
        if layer.training and torch.is_grad_enabled():
            graphs.warn("it is given a KV cache; train with use_cache=False")
        return forward(layer, *args, **kwargs)
    hidden = args[0] if args else None
    if not isinstance(hidden, Tensor):
        graphs.warn("its first argument is not the hidden states")
        return forward(layer, *args, **kwargs)
    is_recomputing = running_backward() != NO_BACKWARD
    if _uncompiled and not is_recomputing:
        _uncompiled.discard(hidden.untyped_storage())
    was_uncompiled = is_recomputing and _uncompiled and hidden.untyped_storage() in _uncompiled
    is_excused = was_uncompiled or _wants_attentions(kwargs)
    result = None if is_excused else _run_graph(graphs, Call(forward, (layer, *args), kwargs))
    if result is None:
        _uncompiled.add(hidden.untyped_storage())
        return forward(layer, *args, **kwargs)
    out, recorded = result
    hand_over(recorded)
    return out


def _is_trained(layer: nn.Module, hidden: Tensor) -> bool:
    """Whether a gradient passes through the layer in training, though this call may record none."""
    if not layer.training or torch.is_inference_mode_enabled():
        return False
    # Only an autograd.Function, such as a reentrant checkpoint, turns forward mode off.
    if hidden.requires_grad and (torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()):
        return True
    return any(each.requires_grad for each in layer.parameters())


def _run_graph(graphs: Graphs, call: Call) -> Result | None:
    """In training there is one graph, also for a first layer whose input needs no gradient, and under `no_grad`.

    That saves compiling. And a graph without backward is fused otherwise, so its router would round otherwise: the
    first forward of a reentrant checkpoint could then choose other experts than its recomputation.
    """
    (layer, hidden, *rest), is_recording = call.args, torch.is_grad_enabled()
    if not _is_trained(layer, hidden):
        return graphs.run(call._replace(args=(layer, hidden if is_recording else hidden.detach(), *rest)))
    if not (is_recording and hidden.requires_grad):
        call = call._replace(args=(layer, hidden.detach().requires_grad_(), *rest))
    if is_recording:
        return graphs.run(call)
    with torch.enable_grad():
        result: Result | None = tree_map_only(Tensor, Tensor.detach, graphs.run(call))
    return result
