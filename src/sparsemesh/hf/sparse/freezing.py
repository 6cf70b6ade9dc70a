"""Freezing the indexers, to which no gradient flows.

An optimizer has no state for a parameter that never had a gradient. A distributed checkpoint then lacks what the next
run's optimizer asks for, and DDP waits for that gradient in vain.
"""

from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_FROZEN = "_sparsemesh_frozen"


def freeze(indexer: nn.Module) -> None:
    """Its parameters, and PEFT's adapters on it, also those that come later."""
    _watch_adapters()
    indexer.requires_grad_(False)
    for module in indexer.modules():
        vars(module)[_FROZEN] = True
        _keep_frozen(module)


@cache
def _watch_adapters() -> None:
    register_module_module_registration_hook(_before_registering)


def _before_registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and hasattr(child, _FROZEN):
        _keep_frozen(parent)


def _keep_frozen(module: nn.Module) -> None:
    """PEFT makes an adapter trainable whenever it activates it."""
    if hasattr(type(module), "adapter_layer_names"):
        vars(module)["set_adapter"] = partial(_activate_frozen, module)


def _activate_frozen(layer: Any, *arguments: Any, **named: Any) -> None:
    type(layer).set_adapter(layer, *arguments, **named)
    layer.requires_grad_(False)
