"""Holding one MoE config to its promises on one problem, and the planted faults that show that this can fail."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.backends import path_for
from sparsemesh.core.devices import GPU, INTERPRETER, gpu_of
from sparsemesh.moe import reference
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.configs import SKEW, MoEConfig
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.check.accuracy import error_norms
from sparsemesh.tools.check.findings import INACCURATE, NOT_FINITE, Tensors, change, flaw
from sparsemesh.tools.check.repeats import VARYING, RedArm, Run, attempt, flip_a_bit, repeated
from sparsemesh.tools.check.worker import hold
from sparsemesh.tools.moe.cases import BY_TOKEN, FACTORS, LORA_SCALES, MATRICES, Case, Layer
from sparsemesh.tools.moe.quantized.weights import of_experts
from sparsemesh.tuning.lookup import Op

NOT_FROZEN_BITS = "with B at zero, the output has not the frozen layer's bits"
BATCH_VARIANT = "not batch invariant"
ROUNDED_OTHERWISE = "not the reference's rounding to FP8"
_MANY_TOKENS = 2**20
_SHARE_OF_FP8_ERROR = 0.75
"""Values that fall on the other side of a tie give up to about half. A result with no rounding gives 1."""


@dataclass(frozen=True)
class Problem:
    """A layer, and the tokens that it gets."""

    layer: Layer
    tokens: int
    busy: int | None = None
    """Route with a steep skew to this many experts, from the first to the last, and some slots to none.

    Only these experts need a float64 copy, however large the layer. None routes evenly to all.
    """
    is_frozen: bool = False
    """Whether the matrices and the biases take no gradient."""

    def __str__(self) -> str:
        routing = "even" if self.busy is None else "skewed"
        return f"T={self.tokens} {self.layer}{' on frozen matrices' * self.is_frozen}, {routing} routing"

    @property
    def frozen(self) -> tuple[str, ...]:
        """The tensors that take no gradient."""
        return MATRICES if self.is_frozen else ()


class _Truth(NamedTuple):
    case: Case
    busy: Tensor
    plain: Tensors
    exact: Tensors


def _of_busy_experts(tensors: Tensors, busy: Tensor) -> Tensors:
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
    packed = {name: of_experts(each, busy) for name, each in case.quantized.items()}
    small = replace(case, tensors=_of_busy_experts(case.tensors, busy), indices=choices, quantized=packed)
    return _Truth(case, busy, *(each.run(reference.fused_moe, problem.frozen) for each in (small, small.double())))


def _lose_a_term(run: Run, case: Case, repeat: int) -> Tensors:
    down = case.tensors["down"].clone()
    down[case.indices.max(), :, -8:] = 0
    return run(replace(case, tensors=case.tensors | {"down": down}))


def _lose_a_row(run: Run, case: Case, repeat: int) -> Tensors:
    results = run(case)
    results["gate_up"][case.indices.max(), -1].zero_()
    return results


def _add_a_nan(run: Run, case: Case, repeat: int) -> Tensors:
    results = run(case)
    results["x"][-1, -1] = torch.nan
    return results


def _drop_a_scale(run: Run, case: Case, repeat: int) -> Tensors:
    results = run(case)
    return results | {"down_a": results["down_a"] / LORA_SCALES[1]}


def _leak_through_zero(run: Run, case: Case, repeat: int) -> Tensors:
    results = run(case)
    if not case.tensors["down_b"].any():
        flip_a_bit(results["out"][-1])
    return results


def _round_otherwise(run: Run, case: Case, repeat: int) -> Tensors:
    results = run(case)
    if results.keys() == {"out"}:
        flip_a_bit(results["out"][-1])
    return results


DROPPED_SCALE = RedArm("LoRA's scale is dropped from the gradient of down's A", INACCURATE, _drop_a_scale)
LORA_RED_ARMS = (
    DROPPED_SCALE,
    RedArm("with B at zero, one bit of the output differs", NOT_FROZEN_BITS, _leak_through_zero),
)
RED_ARMS = (
    RedArm("the kernels lose the last 8 terms of one expert's sum", INACCURATE, _lose_a_term),
    RedArm("one row of a weight gradient is left at zero", INACCURATE, _lose_a_row),
    RedArm("one value of x's gradient is NaN", NOT_FINITE, _add_a_nan),
    VARYING,
    RedArm("in a smaller batch, one bit of a token differs", BATCH_VARIANT, _round_otherwise),
)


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
            case.bare_pass(self.backward, gpu, training, self.problem.frozen)(self.op.configs[name])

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
        run, judged = partial(Case.run, frozen=self.problem.frozen, config=config), dict[str, Tensor]()

        def judge(results: Tensors) -> tuple[str | None, Tensors]:
            judged["out"] = results["out"]
            return _judge(truth, results)

        finding = repeated(run, truth.case, judge, self.red_arm, device)
        if finding or self.backward:
            return finding
        return (
            _check_other_batches(truth.case, config, judged["out"], self.red_arm)
            or _check_against_many_tokens(truth.case, self.problem.layer, name, judged["out"], gpu)
            or _check_zero_b(truth.case, config, self.red_arm)
        )


def _judge(truth: _Truth, results: Tensors) -> tuple[str | None, Tensors]:
    own = _of_busy_experts(results, truth.busy)
    # The other results' rows are long enough to need no slack. These are K numbers.
    slacks = {"weights": torch.finfo(truth.case.tensors["x"].dtype).eps}
    flaws = (flaw(key, own[key], truth.plain[key], truth.exact[key], row_slack=slacks.get(key, 0)) for key in own)
    finding = _stray_gradient(results, truth.busy) or next(filter(None, flaws), None)
    if not finding and truth.case.options.get("fp8"):
        finding = rounded_otherwise(own, truth.plain, truth.exact)
    return finding, own


def rounded_otherwise(results: Tensors, plain: Tensors, exact: Tensors) -> str | None:
    """FP8's error hides much from the accuracy rule. Results that round the same values share most of that error."""
    for key in ("out", "x"):
        apart, error = error_norms(results[key], plain[key].double())[0], error_norms(plain[key], exact[key])[0]
        if not apart <= _SHARE_OF_FP8_ERROR * error:
            return f"{ROUNDED_OTHERWISE}: {key} is {apart:.3g} from PyTorch's, which is {error:.3g} from float64"
    return None


@torch.no_grad()
def _inferred(case: Case, config: MoEConfig) -> Tensors:
    return {"out": case.call(fused_moe, case.tensors, config=config)}


def _check_other_batches(case: Case, config: MoEConfig, out: Tensor, arm: RedArm | None) -> str | None:
    """Tokens keep their bits among other neighbours, and without gradients, where forward may be another binary.

    In the interpreter they keep their places, since NumPy's sums depend on a row's place in its tile.
    """
    order = torch.arange(len(out), device=out.device)
    for tokens in (order[1:].flip(0), order[-13:], order[-1:]) if out.is_cuda else (order[: len(out) // 4 + 1],):
        found = attempt(partial(_inferred, config=config), case.of_tokens(tokens), arm, 0)
        if change(found, {"out": out[tokens]}, 0):
            return f"{BATCH_VARIANT}: out differs in a batch of {len(tokens)} of the tokens, under no_grad"
    return None


def _check_against_many_tokens(case: Case, layer: Layer, name: str, out: Tensor, gpu: GPU) -> str | None:
    """Every config that a token count can bring has the bits of the one for many.

    The interpreter sums a tile's step as NumPy likes, so there the length of a step shows in the bits.
    """
    suits, anchor = FORWARD.menu(gpu)[name].suits, FORWARD.heuristic(layer.shape(_MANY_TOKENS), gpu)
    if gpu == INTERPRETER or name == anchor or not any(suits(layer.shape(2**power)) for power in range(21)):
        return None
    differs = change(_inferred(case, MoEConfig(FORWARD.configs[anchor])), {"out": out}, 0)
    return differs and f"{BATCH_VARIANT}: out differs from that of {anchor!r}, which larger batches take"


def _check_zero_b(case: Case, config: MoEConfig, arm: RedArm | None) -> str | None:
    """A new adapter must change nothing."""

    def forward(given: Case) -> Tensors:
        return {"out": given.call(fused_moe, given.leaves(), config=config).detach()}

    zeros = {name: torch.zeros_like(case.tensors[name]) for name in FACTORS[1::2] if name in case.tensors}
    if not zeros:
        return None
    frozen = replace(case, tensors={name: tensor for name, tensor in case.tensors.items() if name not in FACTORS})
    adapted = attempt(forward, replace(case, tensors=case.tensors | zeros), arm, 0)
    return change(adapted, forward(frozen), 0) and NOT_FROZEN_BITS


def _stray_gradient(results: Tensors, busy: Tensor) -> str | None:
    for key, result in results.items():
        if key not in BY_TOKEN and result.any(dim=tuple(range(1, result.dim()))).index_fill(0, busy, False).any():
            return f"{INACCURATE}: {key} is not zero for an expert with no tokens"
    return None
