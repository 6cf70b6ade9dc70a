"""One op of sparse attention: check a sample of its queries against float64, then time it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import gpu_of
from sparsemesh.sparse import api, operators
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.sparse.problem import Attention, Scoring
from sparsemesh.tools.bench.report import OURS, Record, verdict
from sparsemesh.tools.bench.timing import Work, in_graph, measure
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.cases import AttendProblem, ScoreProblem
from sparsemesh.tools.sparse.truth import Parts, attention_truth, score_truth
from sparsemesh.tuning.lookup import Op

BACKWARD_FLOPS = 2.5
"""As a multiple of forward's."""
_SAMPLED = 32


def sizes_of(problem: Any) -> Record:
    """A dataclass's fields, for JSON."""
    fields = {name: value for name, value in asdict(problem).items() if name != "hard"}
    return fields | {
        name: str(value).removeprefix("torch.") for name, value in fields.items() if isinstance(value, torch.dtype)
    }


def config_of(op: Op[Any, Any], shape: Any, device: torch.device) -> str | None:
    """The name of the config that ran, if it has one."""
    return op.choose(shape, gpu_of(device)).name if path_on(device).kernels else None


def attend(call: Attention) -> dict[str, Tensor]:
    """Through the public function."""
    q, (kv, table), indices, value_dim, scale = call
    out, lse = api.sparse_attention(q, kv, indices, value_dim=value_dim, scale=scale, page_table=table, return_lse=True)
    return {"out": out, "lse": lse}


def score(call: Scoring) -> Tensor:
    """Through the public function."""
    q, (keys, table), weights, positions, first_pos, pool, scale = call
    first = first_pos if positions is None else positions
    return api.index_scores(q, keys, weights, first_pos=first, pool=pool, scale=scale, page_table=table)


def sample_of(q: Tensor) -> Parts:
    """Single queries, evenly from the first to the last."""
    count = q.shape[0] * q.shape[1]
    numbers = dict.fromkeys(step * (count - 1) // (_SAMPLED - 1) for step in range(_SAMPLED))
    places = (divmod(number, q.shape[1]) for number in numbers)
    return [(slice(sequence, sequence + 1), slice(query, query + 1)) for sequence, query in places]


def picked(result: Tensor, parts: Parts) -> Tensor:
    """The parts' queries, one after another."""
    return torch.cat([result[part] for part in parts])


def _record(
    problem: Any, op: Op[Any, Any], flops: float, work: Work, check: Callable[[], str | None], device: torch.device
) -> Record:
    ours = verdict(check())
    if ours["status"] == "ok":
        timing = measure({OURS: in_graph(work, device)}, device)[OURS]
        ours |= {"time": timing, "tflops": flops / timing["ms"] / 1e9}
    config = config_of(op, problem.shape, device)
    return {"shape": sizes_of(problem), "flops": flops, "config": config, "implementations": {OURS: ours}}


def _forward_flops(problem: AttendProblem) -> int:
    return 2 * problem.batch * problem.queries * problem.heads * problem.k * (problem.dim + problem.value_dim)


def run_forward(problem: AttendProblem, device: torch.device) -> Record:
    """`sparse_attention` without gradients."""
    call = problem.inputs(device)

    def check() -> str | None:
        parts = sample_of(call.q)
        return attention_truth(call, parts).objection({name: picked(it, parts) for name, it in attend(call).items()})

    return _record(problem, ATTEND, _forward_flops(problem), lambda: attend(call), check, device)


def run_backward(problem: AttendProblem, device: torch.device) -> Record:
    """The backward operator alone, with both gradients."""
    call = problem.inputs(device)
    out, lse = attend(call).values()
    grad_out, grad_lse = sampler(device, out.dtype, 99)(out.shape, 1), torch.zeros_like(lse)

    def backward(grad_out: Tensor = grad_out) -> list[Tensor]:
        given = call.q, *call.kv, call.indices, call.value_dim, call.scale
        gradients: list[Tensor] = operators.sparse_backward(out, lse, grad_out, grad_lse, [True, True], *given)
        return gradients

    def check() -> str | None:
        """Every query adds to dkv, so for that a second run gives the others no gradient."""
        parts, sampled = sample_of(call.q), torch.zeros_like(grad_out)
        for part in parts:
            sampled[part] = grad_out[part]
        results = {"dq": picked(backward()[0], parts), "dkv": backward(sampled)[1]}
        return attention_truth(call, parts, (grad_out, grad_lse)).objection(results)

    return _record(problem, GRADIENT, BACKWARD_FLOPS * _forward_flops(problem), backward, check, device)


def run_scores(problem: ScoreProblem, device: torch.device) -> Record:
    """`index_scores`. Only the visible pairs count as work."""
    call = problem.inputs(device)
    seen = (min((call.first_pos + query + 1) // call.pool, problem.keys) for query in range(problem.queries))
    flops = 2 * problem.batch * sum(seen) * problem.heads * problem.dim

    def check() -> str | None:
        parts = sample_of(call.q)
        return score_truth(call, parts).objection({"scores": picked(score(call), parts)})

    return _record(problem, SCORE, flops, lambda: score(call), check, device)
