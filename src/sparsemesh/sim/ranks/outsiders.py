"""Modules that were built outside `fn`. What a rank assigns to one, or moves, only that rank sees."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch.nn import Module

from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.ranks.state import Slot

_TABLES = {name for name, value in vars(Module()).items() if isinstance(value, dict | set)}
"""Of parameters, buffers, children and hooks."""
_REGISTERS = [name for name in vars(Module) if name.startswith("register_")]


def keep_modules_apart(patches: Patches) -> None:
    """Their tensors stay shared until then, and `Sharing` watches those."""
    modules = _Modules(patches)
    for name in ("__init__", "__setstate__"):
        patches.method(Module, name, modules.build)
    for name in ("__setattr__", "__delattr__", "add_module", *_REGISTERS):
        patches.method(Module, name, modules.assign)
    patches.method(Module, "_apply", modules.move)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | {
        name: copy(attributes[name]) for name in _TABLES if isinstance(attributes.get(name), dict | set)
    }


class _Modules:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._built: WeakValueDictionary[int, Module] = WeakValueDictionary()
        self._apart: set[int] = set()

    def build(self, original: Callable[..., None], module: Module, /, *args: Any, **options: Any) -> None:
        self._built[id(module)] = module
        original(module, *args, **options)

    def assign(self, original: Callable[..., Any], module: Module, /, *args: Any, **options: Any) -> Any:
        if "_parameters" not in vars(module):  # It is still being built.
            self._built[id(module)] = module
        if id(module) not in self._built and id(module) not in self._apart:
            self._set_apart(module, "__dict__", partial(_copied, _copied(vars(module))))
        return original(module, *args, **options)

    def move(self, original: Callable[..., Any], module: Module, /, *args: Any, **options: Any) -> Any:
        """`.cuda()` and `.to()` keep each parameter, and give it other data."""
        if id(module) in self._built:
            return original(module, *args, **options)
        before = dict(module.named_parameters(recurse=False))
        with unmetered():
            for parameter in before.values():
                if id(parameter) not in self._apart:
                    self._set_apart(parameter, "data", parameter.data.detach)
        moved = self.assign(original, module, *args, **options)
        for name, parameter in before.items():
            this_rank().job.sharing.replace(parameter, module.get_parameter(name))
        return moved

    def _set_apart(self, owner: object, name: str, as_it_was: Callable[[], object]) -> None:
        """Afterwards it is as the first rank to change it has left it, if that has values."""
        rank = this_rank()
        slot = Slot(partial(getattr, owner, name), partial(object.__setattr__, owner, name), lambda _: as_it_was())
        self._apart.add(id(owner))
        rank.job.slots.append(slot)
        self._patches.callback(lambda: slot.set(rank.value_of(slot) if rank.job.values else as_it_was()))
