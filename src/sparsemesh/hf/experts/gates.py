"""Finding out which `Activation` an experts module computes.

Names cannot be trusted: gpt-oss's config says "silu", and its `_apply_gate` does something else. So the module's own
function is run on probe values, and an activation is accepted only if it gives the same numbers.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import use_experts_implementation

from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.stand_in import ALPHA_NAMES, CAP_NAMES, LIMIT_NAMES, Recipe, StandIn, reader_of, recipe_of
from sparsemesh.moe.activation import KINDS, Activation
from sparsemesh.moe.reference import activate

Gate = tuple[str, float | None, float | None, float | None, bool]
"""The fields of an `Activation`, and whether gate and up are interleaved."""

_HONOURED = ("experts_class", "experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate")
_OTHER_OPTIONS = tuple(
    (name, option.default)
    for name, option in inspect.signature(use_experts_implementation).parameters.items()
    if name not in _HONOURED
)
"""What later releases let an experts module declare, such as a norm on each expert's output, with the defaults."""
_recent: list[tuple[Callable[[Any], object], object, Gate]] = []
"""Making a recipe would take a fifth of a decoding call's time."""


def other_option(module: nn.Module, besides: str | None = None) -> str | None:
    """The name of something that the module asks for and `fused_moe` does not do, if there is any."""
    for name, default in _OTHER_OPTIONS:
        if getattr(module, name, default) != default and name != besides:
            return name
    return None


def is_parametrized(module: nn.Module) -> bool:
    """Its class then holds it, and its weights, so no cache may keep that."""
    return "parametrizations" in module._modules


def apply_gate(module: Any, pre: Tensor) -> Tensor:
    """The module's own activation, as transformers' implementations call it."""
    hidden: Tensor = module._apply_gate(pre) if module.has_gate else module.act_fn(pre)
    return hidden


def find_gate(module: nn.Module) -> Gate | None:
    """What the module computes, or None (with one warning) if the fused experts cannot."""
    option, is_eager = other_option(module), not torch.compiler.is_compiling()
    if is_eager and not option and (known := _as_before(module)):
        return known
    name = type(module).__name__.removeprefix("Parametrized")  # Its class while PEFT adds an adapter to it.
    gate: Gate | None = _find_gate(recipe := recipe_of(module), name, option)
    if is_eager and gate and not is_parametrized(module):
        _remember(module, recipe, gate)
    return gate


def _as_before(module: nn.Module) -> Gate | None:
    for read, found, gate in _recent:
        try:
            if read(module) == found:
                return gate
        except AttributeError:  # It is another kind of module.
            continue
    return None


def _remember(module: nn.Module, recipe: Recipe, gate: Gate) -> None:
    with suppress(AttributeError):  # A kernel from the hub need not be a method.
        _recent[:] = [(read := reader_of(recipe), read(module), gate), *_recent[:7]]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_gate(recipe: Recipe, name: str, option: str | None) -> Gate | None:
    if option:
        warn_once(f"{name} sets {option}, which the fused experts lack, so it takes a slower, unfused path")
        return None
    gate = _probe(recipe)
    if gate is None:
        warn_once(f"no fused activation matches the one in {name}, so it takes a slower, unfused path")
    return gate


@lru_cache(maxsize=256)
def _probe(recipe: Recipe) -> Gate | None:
    # Autocast, the default device and torch.export's fake tensors are all per thread, so a new one has none of them.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_match, StandIn(recipe)).result()


def _match(module: StandIn) -> Gate | None:
    # Every pair of these, as gate and up: dense where the curves differ, and far enough out to meet any clamp.
    sizes = torch.tensor([0.0, 0.01, 0.3, 0.7, 1.1, 1.9, 2.7, 4.3, 6.1, 9.7, 23.0, 1e2, 1e4, 1e9], dtype=torch.float64)
    values = torch.cat((sizes, -sizes))
    pairs = torch.cartesian_prod(values, values).view(len(values), len(values), 2)
    pre = torch.cat((pairs.flatten(1), pairs.mT.flatten(1)))  # Laid out both ways: interleaved, and in halves.
    try:
        expected = apply_gate(module, pre.clone())
    except Exception:  # It needs more than the recipe, or its own width or dtype. The slow path gives it those.
        return None
    for activation in _candidates(module):
        for interleaved in (False, True):
            found = activate(pre, activation, interleaved)
            if found.shape == expected.shape and torch.allclose(found, expected.double(), rtol=1e-6, atol=1e-6):
                return activation.kind, activation.limit, activation.alpha, activation.up_limit, interleaved
    return None


def _number(module: StandIn, names: tuple[str, ...]) -> float | None:
    values = (vars(module).get(name) for name in names)
    return next((float(value) for value in values if isinstance(value, (int, float)) and value > 0), None)


def _candidates(module: StandIn) -> Iterator[Activation]:
    gated = module.has_gate
    limit, alpha = _number(module, LIMIT_NAMES), _number(module, ALPHA_NAMES)
    for kind in KINDS:
        plain = Activation(kind)
        if plain.gated == gated:
            yield plain
            if plain.caps:
                # It may have no soft caps, or none that we take.
                with suppress(LookupError, AttributeError, TypeError, ValueError):
                    gate_cap, up_cap = (getattr(module.act_fn, name).softcap for name in CAP_NAMES)
                    yield Activation(kind, float(gate_cap), up_limit=float(up_cap))
                continue
            for some_limit in (limit, math.inf) if gated else (None,):
                for some_alpha in (None, alpha) if plain.curve == "silu" and alpha != math.inf else (None,):
                    yield Activation(kind, some_limit, some_alpha)
