"""What an experts module's activation may depend on: as a hashable recipe, and as a stand-in built from that.

A recipe holds only constants. So `torch.compile` can hand it to ordinary Python while tracing, guards every part of
it, and shares compiled code between layers whose recipes are equal. None of that is true of the module itself.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

Recipe = tuple[tuple[str, str, Any], ...]
"""For each attribute: its name, how to rebuild it, and from what."""

LIMIT_NAMES = ("limit", "swiglu_limit")
ALPHA_NAMES = ("alpha", "swiglu_alpha")
CAP_NAMES = ("gate_softcap", "up_softcap")
"""Modules of `act_fn`, each with a number named `softcap`."""
_EXPERTS_READ = ("has_gate", "_apply_gate", "act_fn", *LIMIT_NAMES, *ALPHA_NAMES)
_CURVES_READ = ("forward", "act", "approximate", "inplace", "precomputed_constant", *CAP_NAMES, "softcap")
_LEAVES = ("as is", "method", "partial")


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _describe(value: Any, owner: nn.Module) -> tuple[str, Any]:
    if isinstance(value, (int, float)):
        return "as is", guard_scalar(value)
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return "as is", value
    if isinstance(value, MethodType) and value.__self__ is owner:
        return "method", value.__func__
    if isinstance(value, partial) and not value.args and all(isinstance(v, str) for v in value.keywords.values()):
        return "partial", (value.func, tuple(value.keywords.items()))
    if isinstance(value, nn.Module) and not _has_hooks(value):
        return "module", recipe_of(value, _CURVES_READ)
    return "withheld", None


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether a kernel from the hub has taken the place of its `forward`."""
    return "_kernel_repo" in vars(module)


def _read(module: nn.Module, name: str) -> Any:
    """A kernel from the hub computes what the class's own `forward` does, but only on a GPU."""
    if name == "forward" and has_hub_kernel(module):
        return MethodType(type(module).forward, module)
    return getattr(module, name)


def recipe_of(module: nn.Module, names: tuple[str, ...] = _EXPERTS_READ) -> Recipe:
    """Describe the attributes that the known activations read."""
    return tuple([(name, *_describe(_read(module, name), module)) for name in names if hasattr(module, name)])


def reader_of(recipe: Recipe) -> Callable[[Any], object]:
    """A quick way to read again what went into a recipe. A stand-in's functions can have reached nothing else."""
    own = (f"{name}.__func__" if how == "method" else name for name, how, _ in recipe if how in _LEAVES)
    read = attrgetter("__class__", "__class__", *own)  # Twice, for a tuple where it has nothing else.
    inner = [(name, reader_of(source)) for name, how, source in recipe if how == "module"]

    def read_all(module: Any) -> object:
        leaves = read(module)
        found: list[object] = [*map(type, leaves), leaves]  # A parameter of one element equals its number.
        for name, read_inner in inner:
            found += read_inner(child := getattr(module, name)), _has_hooks(child)
        return found

    return read_all


class StandIn:
    """Runs a module's own functions, but stops any that reach for something outside the recipe."""

    def __init__(self, recipe: Recipe) -> None:
        for name, how, source in recipe:
            if how == "as is":
                setattr(self, name, source)
            elif how == "method":
                setattr(self, name, MethodType(source, self))
            elif how == "partial":
                setattr(self, name, partial(source[0], **dict(source[1])))
            elif how == "module":
                setattr(self, name, StandIn(source))

    def __getattr__(self, name: str) -> Any:
        # Not AttributeError, which `hasattr` and `getattr` with a default would swallow.
        raise LookupError(name)

    def __call__(self, *arguments: Any) -> Any:
        """Call `forward`, as a module would."""
        return self.forward(*arguments)
