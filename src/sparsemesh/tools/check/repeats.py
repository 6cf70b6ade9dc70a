"""Running an op several times on the same inputs, with or without a planted fault."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.tools.check.findings import NOT_REPEATED, Tensors, change, dirty_memory

REPEATS = 3
Run = Callable[[Any], Tensors]
"""From an op's inputs to its results."""
Judge = Callable[[Tensors], tuple[str | None, Tensors]]
"""From a run's results to what is wrong with them, and the part of them that must repeat."""


class RedArm(NamedTuple):
    """A fault that a probe plants on purpose."""

    fault: str
    finding: str
    """How the probe's answer must begin."""
    plant: Callable[[Run, Any, int], Tensors] | None = None
    """From an honest run, its inputs and the number of the repeat, to faulty results. It must pickle."""


def attempt(run: Run, inputs: Any, arm: RedArm | None, repeat: int, deterministic: bool = True) -> Tensors:
    """One repeat in dirty memory, with the arm's fault if there is one."""
    with dirty_memory(deterministic):
        return arm.plant(run, inputs, repeat) if arm and arm.plant else run(inputs)


def repeated(
    run: Run, inputs: Any, judge: Judge, arm: RedArm | None, device: torch.device, deterministic: bool = True
) -> str | None:
    """The first thing that is wrong with a run's results, or that differs from the first run's."""
    first: Tensors = {}
    # The interpreter is slow, and runs one program at a time, so it has no races to find.
    for repeat in range(REPEATS if device.type == "cuda" or arm else 1):
        finding, steady = judge(attempt(run, inputs, arm, repeat, deterministic))
        first = first or steady
        if finding := finding or change(steady, first, repeat):
            return finding
    return None


def flip_a_bit(row: Tensor) -> None:
    """The least fault that a repeat must show."""
    row[-1:].view(torch.uint8)[:1].bitwise_xor_(1)


def _vary(run: Run, inputs: Any, repeat: int) -> Tensors:
    results = run(inputs)
    if repeat == REPEATS - 1:
        flip_a_bit(results["out"][(0,) * (results["out"].dim() - 1)])
    return results


VARYING = RedArm("one bit of the output differs in the last repeat", NOT_REPEATED, _vary)
