"""Holding one config of sparse attention to its promises, and the planted faults that show that this can fail."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import GPU, gpu_of
from sparsemesh.sparse.loss.menu import LOSS
from sparsemesh.sparse.menu import ATTEND, GRADIENT, POOL, SCORE
from sparsemesh.sparse.problem import Attention, Scoring
from sparsemesh.tools.check.findings import INACCURATE, NOT_FINITE, Tensors, dirty_memory
from sparsemesh.tools.check.repeats import VARYING, RedArm, Run, repeated
from sparsemesh.tools.check.worker import hold
from sparsemesh.tools.sparse.cases import Backward, Problem
from sparsemesh.tools.sparse.fp8_cases import FP8ScoreProblem
from sparsemesh.tools.sparse.grouped.faults import GROUPED_RED_ARMS
from sparsemesh.tools.sparse.loss_cases import Lesson, LossProblem
from sparsemesh.tools.sparse.truth import Truth
from sparsemesh.tuning.lookup import Op

Gated = Problem | LossProblem | FP8ScoreProblem


def _lose_a_bias(run: Run, inputs: Any, repeat: int) -> Tensors:
    keys, gate, bias = inputs
    return run((keys, gate, torch.cat([bias[:-1], bias[:1]])))


def _lose_a_head(run: Run, call: Scoring, repeat: int) -> Tensors:
    weights = call.weights.clone()
    weights[0, -1, -1] = 0
    return run(call._replace(weights=weights))


def _see_ahead(run: Run, call: Scoring, repeat: int) -> Tensors:
    return run(call._replace(first_pos=call.first_pos + 1))


def _lose_slots(run: Run, call: Attention, repeat: int) -> Tensors:
    indices = call.indices.clone()
    indices[..., -4:] = -1
    return run(call._replace(indices=indices))


def _lose_slots_in_dkv(run: Run, inputs: Backward, repeat: int) -> Tensors:
    return run(inputs) | {"dkv": _lose_slots(lambda call: run(inputs._replace(call=call)), inputs.call, repeat)["dkv"]}


def _leave_unwritten(run: Run, inputs: Backward, repeat: int) -> Tensors:
    results = run(inputs)
    if not torch.are_deterministic_algorithms_enabled():
        results["dq"][-1, -1, -1] = torch.empty_like(results["dq"][-1, -1, -1])
    return results


def _lose_a_teacher(run: Run, inputs: Lesson, repeat: int) -> Tensors:
    lse = inputs.teacher.lse.clone()
    lse[..., -1] = torch.inf
    return run(inputs._replace(teacher=inputs.teacher._replace(lse=lse)))


def _lose_a_query_in_dkeys(run: Run, inputs: Lesson, repeat: int) -> Tensors:
    grad_loss = inputs.grad_loss.clone()
    grad_loss[:, ::7] = 0
    return run(inputs) | {"dkeys": run(inputs._replace(grad_loss=grad_loss))["dkeys"]}


RED_ARMS: dict[Op[Any, Any], list[RedArm]] = {
    **GROUPED_RED_ARMS,
    POOL: [RedArm("pool_keys gives a pool's last member the first one's bias", INACCURATE, _lose_a_bias)],
    SCORE: [
        RedArm("index_scores loses one head of one query", INACCURATE, _lose_a_head),
        RedArm("index_scores sees one token ahead", INACCURATE, _see_ahead),
    ],
    ATTEND: [RedArm("forward loses the last 4 slots of each list", INACCURATE, _lose_slots), VARYING],
    GRADIENT: [
        RedArm("dkv loses the last 4 slots of each list", INACCURATE, _lose_slots_in_dkv),
        RedArm("with atomics, one row of dq is left unwritten", NOT_FINITE, _leave_unwritten),
    ],
    LOSS: [
        RedArm("the loss's target lacks the attention's last head", INACCURATE, _lose_a_teacher),
        RedArm("the index keys' gradient lacks every seventh query", INACCURATE, _lose_a_query_in_dkeys),
    ],
}


def _find_truths(problems: tuple[Gated, ...], device: torch.device) -> list[tuple[Any, Truth]]:
    made: list[Any] = [problem.inputs(device) for problem in problems]
    return [(inputs, problem.truth(inputs)) for problem, inputs in zip(problems, made, strict=True)]


@dataclass(frozen=True)
class SparseProbe:
    """The configs of one op, on one or more of its problems."""

    problems: tuple[Gated, ...]
    red_arm: RedArm | None = None

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))

    @property
    def op(self) -> Op[Any, Any]:
        """Whose problems they are."""
        return self.problems[0].op

    @property
    def _modes(self) -> tuple[bool, ...]:
        """Whether algorithms are deterministic. Backward has other kernels where they are."""
        return (False, True) if self.op in (GRADIENT, LOSS) else (False,)

    def trace(self, name: str, gpu: GPU) -> None:
        """Launch the kernels of the named config on meta tensors."""
        for problem in self.problems:
            inputs: Any = problem.inputs(torch.device("meta"))
            for deterministic in self._modes:
                with dirty_memory(deterministic):
                    problem.launch(inputs, self.op.configs[name], gpu)

    def check(self, name: str, device: torch.device) -> str | None:
        """Whether every result is finite, accurate, and the same each time. Sums by atomics may vary."""
        if not (path := path_on(device)).kernels:
            return f"the kernels did not run: {path}"
        for problem, (inputs, truth) in zip(self.problems, hold(_find_truths, self.problems, device), strict=True):
            run = partial(problem.launch, config=self.op.configs[name], gpu=gpu_of(device))
            for deterministic in self._modes:
                judge = partial(_judge, truth, deterministic)
                if finding := repeated(run, inputs, judge, self.red_arm, device, deterministic):
                    return finding + (", under deterministic algorithms" if deterministic else "")
        return None


def _judge(truth: Truth, deterministic: bool, results: Tensors) -> tuple[str | None, Tensors]:
    varying = () if deterministic else ("dkv", "dkeys")
    return truth.objection(results), {key: each for key, each in results.items() if key not in varying}
