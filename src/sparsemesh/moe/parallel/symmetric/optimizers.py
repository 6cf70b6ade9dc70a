"""Keeping optimizers from the results of a failure that no `backward` could raise for.

A CUDA graph's replay cannot raise, and a frozen layer or a teacher has no backward of ours.
"""

from functools import cache, reduce
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sparsemesh.core.graphs import is_capturing
from sparsemesh.moe.parallel.symmetric.pool import Pool


class Owner(Protocol):
    """Of a pool. The pool outlives it, for the graph's sake, but must not stop optimizers for ever."""

    pool: Pool | None


_owners: WeakSet[Owner] = WeakSet()
_unchecked: WeakSet[Owner] = WeakSet()
_flagged: WeakSet[torch.optim.Optimizer] = WeakSet()


def guard_optimizers(owner: Owner) -> None:
    """From now on, no step of a torch optimizer changes anything while the owner's pool has a failure."""
    _owners.add(owner)
    _install()


def guard_next_step(owner: Owner) -> None:
    """After a forward. Unless a backward vouches for it, the next step of an optimizer waits for its outcome."""
    _unchecked.add(owner)
    _install()


def vouch_for(owner: Owner) -> None:
    """All its calls so far have succeeded."""
    _unchecked.discard(owner)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _takes_a_flag(optimizer: Any, pools: list[Pool]) -> bool:
    """Fused optimizers read `found_inf` on the device, as they do for a loss scaler."""
    groups = optimizer.param_groups
    devices = {pool.device for pool in pools} | {group["params"][0].device for group in groups if group["params"]}
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False) and all(group.get("fused") for group in groups)
    return is_fused and len(devices) == 1


def _before_step(optimizer: Any, *_: object) -> None:
    for owner in list(_unchecked):
        if owner.pool is not None and not is_capturing(owner.pool.device):
            owner.pool.check()
            vouch_for(owner)
    if not (pools := [owner.pool for owner in _owners if owner.pool is not None]):
        return
    is_captured = any(is_capturing(pool.device) for pool in pools)
    if _takes_a_flag(optimizer, pools):
        for pool in () if is_captured else pools:
            pool.raise_if_alarmed()
        if getattr(optimizer, "found_inf", None) is None:  # A loss scaler's own finds the NaN.
            optimizer.found_inf = reduce(torch.maximum, (pool.found_inf for pool in pools))
            _flagged.add(optimizer)
    elif is_captured:
        raise RuntimeError(
            f"{type(optimizer).__name__} cannot skip a step in a CUDA graph if ExpertParallel fails; give it "
            "fused=True, or step outside the graph"
        )
    else:
        for pool in pools:
            pool.check()


def _after_step(optimizer: Any, *_: object) -> None:
    if optimizer in _flagged:
        _flagged.remove(optimizer)
        del optimizer.found_inf
