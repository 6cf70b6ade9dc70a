"""Holding one MoE config to its promises on one problem, and the planted faults that show that this can fail."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.backends import path_for
from sparsemesh.core.devices import GPU, gpu_of
from sparsemesh.moe import reference
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.configs import SKEW, MoEConfig
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.check.findings import (
    INACCURATE,
    NOT_FINITE,
    NOT_REPEATED,
    REPEATS,
    Tensors,
    change,
    dirty_memory,
    flaw,
    flip_a_bit,
)
from sparsemesh.tools.check.vetting import RedArm
from sparsemesh.tools.check.worker import hold
from sparsemesh.tools.moe.cases import BY_TOKEN, Case, Layer
from sparsemesh.tuning.lookup import Op


@dataclass(frozen=True)
class Problem:
    """A layer, and the tokens that it gets."""

    layer: Layer
    tokens: int
    busy: int | None = None
    """Route with a steep skew to this many experts, from the first to the last, and some slots to none.

    Only these experts need a float64 copy, however large the layer. None routes evenly to all.
    """

    def __str__(self) -> str:
        return f"T={self.tokens} {self.layer}, {'even' if self.busy is None else 'skewed'} routing"


class _Truth(NamedTuple):
    case: Case
    busy: Tensor
    plain: Tensors
    exact: Tensors


def _busy_share(tensors: Tensors, busy: Tensor) -> Tensors:
    return {name: tensor if name in BY_TOKEN else tensor[busy] for name, tensor in tensors.items()}


def _find_truth(problem: Problem, device: torch.device) -> _Truth:
    layer, count = problem.layer, problem.busy or problem.layer.experts
    busy = torch.linspace(0, layer.experts - 1, count).round().long().to(device)
    if problem.busy is None:
        choices = layer.route(problem.tokens, 0, device)
    else:
        # One choice at a time, since there may be fewer busy experts than K. An expert chosen twice counts twice.
        one = replace(layer, experts=count, top_k=1)
        choices = one.route(problem.tokens * layer.top_k, 2 * SKEW, device).view(problem.tokens, -1)
        choices[::17, 0] = -1
    case = layer.case(layer.parameters(device), torch.where(choices < 0, -1, busy[choices]))
    small = replace(case, tensors=_busy_share(case.tensors, busy), indices=choices)
    return _Truth(case, busy, small.run(reference.fused_moe), small.double().run(reference.fused_moe))


Fault = Callable[[Callable[[Case], Tensors], Case, int], Tensors]
"""From an honest way to run a case, the case, and the number of the repeat, to results."""


def _honest(run: Callable[[Case], Tensors], case: Case, repeat: int) -> Tensors:
    return run(case)


def _lose_a_term(run: Callable[[Case], Tensors], case: Case, repeat: int) -> Tensors:
    down = case.tensors["down"].clone()
    down[case.indices.max(), :, -8:] = 0
    return run(replace(case, tensors=case.tensors | {"down": down}))


def _spoil(name: str, harm: Callable[[Tensor], object], first_repeat: int = 0) -> Fault:
    def fault(run: Callable[[Case], Tensors], case: Case, repeat: int) -> Tensors:
        results = run(case)
        if repeat >= first_repeat:
            harm(results[name][-1] if name in BY_TOKEN else results[name][case.indices.max(), -1])
        return results

    return fault


_FAULTS: dict[RedArm, Fault] = {
    RedArm("the kernels lose the last 8 terms of one expert's sum", INACCURATE): _lose_a_term,
    RedArm("one row of a weight gradient is left at zero", INACCURATE): _spoil("gate_up", Tensor.zero_),
    RedArm("one value of x's gradient is NaN", NOT_FINITE): _spoil("x", lambda row: row[-1:].fill_(torch.nan)),
    RedArm("one bit of the output differs in the last repeat", NOT_REPEATED): _spoil(
        "out", flip_a_bit, first_repeat=REPEATS - 1
    ),
}
RED_ARMS = tuple(_FAULTS)


@dataclass(frozen=True)
class MoEProbe:
    """The configs of one pass on one problem. The other pass takes the heuristic's, whatever is set or tuned."""

    problem: Problem
    backward: bool
    red_arm: RedArm | None = None

    def __str__(self) -> str:
        return str(self.problem)

    @property
    def op(self) -> Op[Any, Any]:
        """The pass."""
        return BACKWARD if self.backward else FORWARD

    def trace(self, name: str, gpu: GPU) -> None:
        """Launch the kernels of the named config on meta tensors."""
        layer, meta = self.problem.layer, torch.device("meta")
        case = layer.case(layer.parameters(meta), layer.route(self.problem.tokens, 0, meta))
        for training in (True,) if self.backward else (True, False):
            case.bare_pass(self.backward, gpu, training)(self.op.configs[name])

    def check(self, name: str, device: torch.device) -> str | None:
        """Whether the output and every gradient are finite, accurate, and the same each time."""
        if not (path := path_for(device, self.problem.layer.dtype)).kernels:
            return f"the kernels did not run: {path}"
        truth = hold(_find_truth, self.problem, device)
        shape, gpu = self.problem.layer.shape(self.problem.tokens), gpu_of(device)
        config = MoEConfig(
            FORWARD.configs[FORWARD.heuristic(shape, gpu) if self.backward else name],
            BACKWARD.configs[name if self.backward else BACKWARD.heuristic(shape, gpu)],
        )
        fault = _FAULTS[self.red_arm] if self.red_arm else _honest
        first: Tensors = {}
        # The interpreter is slow, and runs one program at a time, so it has no races to find.
        for repeat in range(REPEATS if device.type == "cuda" or self.red_arm else 1):
            with dirty_memory():
                results = fault(lambda case: case.run(config=config), truth.case, repeat)
            if stray := _stray_gradient(results, truth.busy):
                return stray
            results = _busy_share(results, truth.busy)
            first = first or results
            for key, result in results.items():
                # The other results' rows are long enough to need no slack. These are K numbers.
                slack = torch.finfo(self.problem.layer.dtype).eps * (key == "weights")
                finding = flaw(key, result, truth.plain[key], truth.exact[key], row_slack=slack)
                if finding := finding or change(key, result, first[key], repeat):
                    return finding
        return None if self.backward else _check_inference(truth, config)


def _check_inference(truth: _Truth, config: MoEConfig) -> str | None:
    """Without gradients, forward keeps nothing, and is another binary."""
    with torch.no_grad(), dirty_memory():
        out = truth.case.call(fused_moe, truth.case.tensors, config=config)
    return flaw("out under no_grad", out, truth.plain["out"], truth.exact["out"])


def _stray_gradient(results: Tensors, busy: Tensor) -> str | None:
    for key, result in results.items():
        if key not in BY_TOKEN and result.any(dim=tuple(range(1, result.dim()))).index_fill(0, busy, False).any():
            return f"{INACCURATE}: {key} is not zero for an expert with no tokens"
    return None
