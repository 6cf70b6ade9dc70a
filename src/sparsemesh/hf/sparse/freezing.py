"""Freezing the indexers, to which no gradient flows, and thawing them for a loss of their own.

An optimizer has no state for a parameter that never had a gradient. A distributed checkpoint then lacks what the next
run's optimizer asks for, and DDP waits for that gradient in vain.
"""

from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_FROZEN = "_sparsemesh_frozen"
_ACTIVATING = ("set_adapter", "enable_adapters")


def freeze(indexer: nn.Module) -> None:
    """Its parameters, and PEFT's adapters on it and copies of it, also those that come later."""
    _watch_adapters()
    indexer.requires_grad_(False)
    for module in indexer.modules():
        vars(module)[_FROZEN] = True
        _keep_frozen(module)


def thaw(indexer: nn.Module, *, only_adapters: bool) -> None:
    """Undo that. In a model with adapters only those are saved, so only the active ones may learn."""
    modules: list[Any] = list(indexer.modules())
    for module in modules:
        for name in (_FROZEN, *_ACTIVATING):
            vars(module).pop(name, None)
    for module in filter(is_adapter, modules):
        module.set_adapter(module.active_adapters)
    for parameter in () if only_adapters else indexer.parameters():
        parameter.requires_grad_(parameter.is_floating_point())


def is_adapter(module: Any) -> bool:
    """Whether it is one of PEFT's layers."""
    return hasattr(type(module), "adapter_layer_names")


@cache
def _watch_adapters() -> None:
    register_module_module_registration_hook(_before_registering)


def _before_registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name in ("base_layer", "original_module") and hasattr(child, _FROZEN):
        _keep_frozen(parent)


def _keep_frozen(module: nn.Module) -> None:
    """PEFT makes an adapter trainable whenever it activates it."""
    if is_adapter(module):
        vars(module).update({name: partial(_activate_frozen, module, name) for name in _ACTIVATING})


def _activate_frozen(layer: Any, method: str, /, *arguments: Any, **named: Any) -> None:
    getattr(type(layer), method)(layer, *arguments, **named)
    layer.requires_grad_(False)
