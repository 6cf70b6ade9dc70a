"""Taking a layer's gradient checkpoint over from transformers, so that its graphs can recompute by themselves.

Where transformers would call torch's checkpoint, it calls the layer, whose `forward` then owes that checkpoint.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

Checkpoint = Callable[..., Any]

NAME = "_gradient_checkpointing_func"
_KEPT_AS = "_sparsemesh_checkpoint"
"""Under `NAME`, Dynamo would take the layer's own value for the property."""
_UNDERSTOOD = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}
_owed: ContextVar[Checkpoint | None] = ContextVar("owed", default=None)


def claim_checkpoint() -> Checkpoint | None:
    """The one that transformers has left out around this call of a layer, if any."""
    if found := _owed.get():
        _owed.set(None)
    return found


def _leave_to_layer(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if options.get("use_reentrant") is not False or not options.keys() <= _UNDERSTOOD:
        return checkpoint(function, *arguments, **options)
    token = _owed.set(partial(checkpoint, **options))
    try:
        return function(*arguments)
    finally:
        _owed.reset(token)


def _is_wrapped(layer: nn.Module) -> bool:
    """A wrapper may not call our `forward`, or may have to run in the recomputation too, as offloading does."""
    own = vars(layer)
    return bool(getattr(own.get("_hf_hook"), "offload", "forward" in own) or own.get("_compiled_call_impl"))


def _get(layer: Any) -> Any:
    found = getattr(layer, _KEPT_AS)
    if (
        torch.compiler.is_compiling()
        or type(found) is not partial
        or found.func is not checkpoint
        or _is_wrapped(layer)
    ):
        return found
    return partial(_leave_to_layer, **found.keywords)


def _set(layer: nn.Module, function: Checkpoint) -> None:
    if type(function) is partial and function.func is _leave_to_layer:
        function = partial(checkpoint, **function.keywords)
    vars(layer)[_KEPT_AS] = function


FUNCTION = property(_get, _set)
"""For a layer's class, under `NAME`."""
