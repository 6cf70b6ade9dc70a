"""A module's code and settings without its tensors: as a hashable recipe, and as a stand-in rebuilt from that.

A recipe holds only constants. So `torch.compile` can hand it to ordinary Python while tracing, guards every part of
it, and shares compiled code between layers whose recipes are equal. None of that is true of the module itself.
"""

from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

Recipe = tuple[type, tuple[tuple[str, str, Any], ...]]
"""A class, and for each attribute its name, how to rebuild it, and from what."""

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def _describe(value: Any, owner: nn.Module) -> tuple[str, Any]:
    if isinstance(value, (int, float)):
        return "as is", guard_scalar(value)
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return "as is", value
    if isinstance(value, MethodType) and value.__self__ is owner:
        return "method", value.__func__
    if isinstance(value, partial) and not value.args and all(isinstance(v, str) for v in value.keywords.values()):
        return "partial", (value.func, tuple(value.keywords.items()))
    return "withheld", None


def recipe_of(module: nn.Module) -> Recipe:
    """Describe a module and its submodules."""
    parts = [(name, *_describe(value, module)) for name, value in module.__dict__.items() if name not in _BOOKKEEPING]
    parts += [(name, "withheld", None) for name in (*module._parameters, *module._buffers)]
    parts += [(name, "module", recipe_of(child)) for name, child in module.named_children()]
    return type(module), tuple(parts)


def stand_in(recipe: Recipe) -> Any:
    """Rebuild a module. What was withheld becomes a bare object, so that code which computes with it fails."""
    kind, parts = recipe
    module: nn.Module = object.__new__(kind)
    nn.Module.__init__(module)
    for name, how, source in parts:
        if how == "module":
            module.add_module(name, stand_in(source))
        elif how == "method":
            vars(module)[name] = MethodType(source, module)
        elif how == "partial":
            vars(module)[name] = partial(source[0], **dict(source[1]))
        else:
            vars(module)[name] = source if how == "as is" else object()
    return module
