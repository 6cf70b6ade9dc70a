"""Finding out which `Activation` an experts module computes.

Names cannot be trusted: gpt-oss's config says "silu", and its `_apply_gate` does something else. So the module's own
function is run on probe values, and an activation is accepted only if it gives the same numbers.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from sparsemesh.moe.activation import KINDS, Activation
from sparsemesh.moe.paths import warn_once
from sparsemesh.moe.reference import activate

Gate = tuple[str, float | None, float | None, bool]
"""An activation's kind, limit and alpha, and whether gate and up are interleaved."""

_LIMIT_NAMES = ("limit", "swiglu_limit")
_ALPHA_NAMES = ("alpha", "swiglu_alpha")
_known: dict[tuple[Any, ...], Gate | None] = {}


def apply_gate(module: Any, pre: Tensor) -> Tensor:
    """The module's own activation, as transformers' implementations call it."""
    hidden: Tensor = module._apply_gate(pre) if module.has_gate else module.act_fn(pre)
    return hidden


def find_gate(module: nn.Module) -> Gate | None:
    """What the module computes, or None (with one warning) if no fused activation matches."""
    # Read out here, these become guards under torch.compile, so layers that share compiled code cannot be confused.
    curve = type(getattr(module, "act_fn", None)).__name__
    gate: Gate | None = _find_gate(module, curve, _number(module, _LIMIT_NAMES), _number(module, _ALPHA_NAMES))
    return gate


def _number(module: nn.Module, names: tuple[str, ...]) -> float | None:
    for name in names:
        value = getattr(module, name, None)
        if isinstance(value, (int, float)) and value > 0:
            return float(guard_scalar(value))
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_gate(module: Any, curve: str, limit: float | None, alpha: float | None) -> Gate | None:
    key = (curve, limit, alpha, *_fingerprint(module))
    if key not in _known:
        _known[key] = _probe(module, limit, alpha)
    if _known[key] is None:
        warn_once(f"no fused activation matches the one in {type(module).__name__}, so it takes a slower, unfused path")
    return _known[key]


def _fingerprint(module: nn.Module) -> Iterator[Any]:
    """All that the activation can depend on, short of tensors: code, settings, and the same of submodules."""
    gate = getattr(module, "_apply_gate", None)
    yield type(module), getattr(gate, "__func__", gate)
    for name, value in vars(module).items():
        if isinstance(value, (int, float, str)) or (name == "act_fn" and callable(value)):
            yield name, value
    for child in module.children():
        yield from _fingerprint(child)


def _probe(module: Any, limit: float | None, alpha: float | None) -> Gate | None:
    if _has_own_tensors(module):
        return None
    # Every pair of these, as gate and up: dense where the curves differ, and far enough out to meet any clamp.
    sizes = torch.tensor(
        [0.0, 0.01, 0.3, 0.7, 1.1, 1.9, 2.7, 4.3, 6.1, 9.7, 23.0, 1e2, 1e4, 1e9], device="cpu"
    ).double()
    values = torch.cat((sizes, -sizes))
    pairs = torch.cartesian_prod(values, values).view(len(values), len(values), 2)
    pre = torch.cat((pairs.flatten(1), pairs.mT.flatten(1)))  # Laid out both ways: interleaved, and in halves.
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        try:
            expected = apply_gate(module, pre.clone())
        except Exception:  # It may insist on its own width, dtype or device; the slow path gives it those.
            return None
        for activation in _candidates(module.has_gate, limit, alpha):
            for interleaved in (False, True):
                found = activate(pre, activation, interleaved)
                if found.shape == expected.shape and torch.allclose(found, expected.double(), rtol=1e-6, atol=1e-6):
                    return activation.kind, activation.limit, activation.alpha, interleaved
    return None


def _has_own_tensors(module: nn.Module) -> bool:
    """An activation with parameters or buffers may match today, and not after a step of training."""
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    return any("_proj" not in name for name in names)


def _candidates(gated: bool, limit: float | None, alpha: float | None) -> Iterator[Activation]:
    for kind in KINDS:
        plain = Activation(kind)
        if plain.gated == gated:
            yield plain
            for some_limit in (limit, math.inf) if gated else (None,):
                for some_alpha in (None, alpha) if plain.curve == "silu" and alpha != math.inf else (None,):
                    yield Activation(kind, some_limit, some_alpha)
