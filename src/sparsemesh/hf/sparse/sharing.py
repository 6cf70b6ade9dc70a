"""Layers that attend to an earlier layer's keys and values, which reach them outside the layers' own results."""

from typing import Any

import torch
from torch import Tensor

_DETACHED = "detached"
_REENTRANT = (
    "kv_source_layers has layers share their latents, or their keys and values, and a reentrant checkpoint would lose "
    "that gradient: enable checkpointing with use_reentrant=False"
)


def share(shared: Any, source: int, tensors: tuple[Tensor, ...]) -> None:
    """Each source has an entry, so a checkpoint recomputes from the right one."""
    shared[str(source)] = tensors
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        shared[_DETACHED] = ()


def shared_by(shared: Any, source: int) -> tuple[Tensor, ...]:
    """What that layer gave to `share`."""
    if _DETACHED in shared and torch.is_grad_enabled():  # A checkpoint that is not transformers' own.
        raise ValueError(_REENTRANT)
    tensors: tuple[Tensor, ...] = shared[str(source)]
    return tensors


def check_checkpoints(decoder: Any) -> None:
    """Refuse transformers' own reentrant checkpoints before the forward."""
    for layer in decoder.layers if decoder.training and torch.is_grad_enabled() else ():
        if layer.gradient_checkpointing and layer.self_attn.store_full_length_kv:
            options = getattr(layer._gradient_checkpointing_func, "keywords", {})
            if options.get("use_reentrant"):
                raise ValueError(_REENTRANT)
