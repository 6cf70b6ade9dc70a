"""Finding out which `Activation` an experts module computes.

Names cannot be trusted: gpt-oss's config says "silu", and its `_apply_gate` does something else. So the module's own
function is run on probe values, and an activation is accepted only if it gives the same numbers.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.stand_in import Recipe, recipe_of, stand_in
from sparsemesh.moe.activation import KINDS, Activation
from sparsemesh.moe.paths import warn_once
from sparsemesh.moe.reference import activate

Gate = tuple[str, float | None, float | None, bool]
"""An activation's kind, limit and alpha, and whether gate and up are interleaved."""


def apply_gate(module: Any, pre: Tensor) -> Tensor:
    """The module's own activation, as transformers' implementations call it."""
    hidden: Tensor = module._apply_gate(pre) if module.has_gate else module.act_fn(pre)
    return hidden


def find_gate(module: nn.Module) -> Gate | None:
    """What the module computes, or None (with one warning) if no fused activation matches."""
    gate: Gate | None = _find_gate(recipe_of(module))
    return gate


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_gate(recipe: Recipe) -> Gate | None:
    gate = _probe(recipe)
    if gate is None:
        warn_once(f"no fused activation matches the one in {recipe[0].__name__}, so it takes a slower, unfused path")
    return gate


@cache
def _probe(recipe: Recipe) -> Gate | None:
    """A stand-in has no tensors, so an activation with parameters, which training would change, never matches."""
    # Every pair of these, as gate and up: dense where the curves differ, and far enough out to meet any clamp.
    sizes = torch.tensor(
        [0.0, 0.01, 0.3, 0.7, 1.1, 1.9, 2.7, 4.3, 6.1, 9.7, 23.0, 1e2, 1e4, 1e9], device="cpu"
    ).double()
    values = torch.cat((sizes, -sizes))
    pairs = torch.cartesian_prod(values, values).view(len(values), len(values), 2)
    pre = torch.cat((pairs.flatten(1), pairs.mT.flatten(1)))  # Laid out both ways: interleaved, and in halves.
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        try:
            module = stand_in(recipe)
            expected = apply_gate(module, pre.clone())
        except Exception:  # It may insist on its own tensors, width, dtype or device; the slow path gives it those.
            return None
        for activation in _candidates(module):
            for interleaved in (False, True):
                found = activate(pre, activation, interleaved)
                if found.shape == expected.shape and torch.allclose(found, expected.double(), rtol=1e-6, atol=1e-6):
                    return activation.kind, activation.limit, activation.alpha, interleaved
    return None


def _number(module: Any, *names: str) -> float | None:
    values = (getattr(module, name, None) for name in names)
    return next((float(value) for value in values if isinstance(value, (int, float)) and value > 0), None)


def _candidates(module: Any) -> Iterator[Activation]:
    gated = module.has_gate
    limit, alpha = _number(module, "limit", "swiglu_limit"), _number(module, "alpha", "swiglu_alpha")
    for kind in KINDS:
        plain = Activation(kind)
        if plain.gated == gated:
            yield plain
            for some_limit in (limit, math.inf) if gated else (None,):
                for some_alpha in (None, alpha) if plain.curve == "silu" and alpha != math.inf else (None,):
                    yield Activation(kind, some_limit, some_alpha)
