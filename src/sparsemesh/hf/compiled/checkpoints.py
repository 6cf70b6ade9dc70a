"""Taking a layer's gradient checkpoint over from transformers, so that its graphs can recompute by themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sparsemesh.core.autograd_state import has_saved_tensor_hooks

NAME = "_gradient_checkpointing_func"
_UNDERSTOOD = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}


def taken_over(layer: nn.Module) -> Callable[..., Any] | None:
    """The checkpoint that transformers would have put around this call, if that is now up to us.

    Hooks on saved tensors, as offloading has, would be given the weights too. And a wrapper of `forward` may have
    to run again in a recomputation, as `device_map`'s does if it offloads.
    """
    own = vars(layer)
    is_asked = isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing and layer.training
    if not is_asked or type(found := own.get(NAME)) is not partial:
        return None
    options = found.keywords
    is_plain = found.func is checkpoint and options.get("use_reentrant") is False and options.keys() <= _UNDERSTOOD
    is_wrapped = getattr(own.get("_hf_hook"), "offload", "forward" in own)
    return found if is_plain and not is_wrapped and not has_saved_tensor_hooks() else None


def _just_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*arguments)


def _get(layer: nn.Module) -> Any:
    if NAME not in vars(layer):
        raise AttributeError(NAME)
    found = vars(layer)[NAME]
    return found if torch.compiler.is_compiling() or not taken_over(layer) else partial(_just_call, **found.keywords)


FUNCTION = property(_get, lambda layer, function: vars(layer).update({NAME: function}))
"""For a layer's class, under `NAME`."""
