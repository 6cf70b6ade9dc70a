"""One op of sparse attention: check a sample of its queries against float64, then time it."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import gpu_of
from sparsemesh.sparse import api, operators
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.sparse.problem import Attention, Scales, Scoring
from sparsemesh.tools.bench.report import OURS, Record, failure, verdict
from sparsemesh.tools.bench.timing import Work, in_graph, measure
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.cases import AttendProblem, ScoreProblem
from sparsemesh.tools.sparse.cudnn import CUDNN, Backward, cudnn_backward
from sparsemesh.tools.sparse.deepgemm import DEEPGEMM, deepgemm_scores
from sparsemesh.tools.sparse.fp8_cases import FP8ScoreProblem
from sparsemesh.tools.sparse.truth import Parts, Truth, attention_truth, score_truth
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


def score(call: Scoring, scales: Scales | None = None) -> Tensor:
    """Through the public function."""
    q, (keys, table), weights, positions, first_pos, pool, scale = call
    first = first_pos if positions is None else positions
    q_scales, key_scales = scales or (None, None)
    return api.index_scores(
        q, keys, weights, first_pos=first, pool=pool, scale=scale, page_table=table,
        q_scales=q_scales, key_scales=key_scales,
    )  # fmt: skip


def sample_of(q: Tensor) -> Parts:
    """Single queries, evenly from the first to the last."""
    count = q.shape[0] * q.shape[1]
    numbers = dict.fromkeys(step * (count - 1) // (_SAMPLED - 1) for step in range(_SAMPLED))
    places = (divmod(number, q.shape[1]) for number in numbers)
    return [(slice(sequence, sequence + 1), slice(query, query + 1)) for sequence, query in places]


def picked(result: Tensor, parts: Parts) -> Tensor:
    """The parts' queries, one after another."""
    return torch.cat([result[part] for part in parts])


def only_in(grad: Tensor, parts: Parts) -> Tensor:
    """With zeros for all other queries."""
    kept = torch.zeros_like(grad)
    for part in parts:
        kept[part] = grad[part]
    return kept


def _record(
    problem: Any, op: Op[Any, Any], flops: float, works: dict[str, Work], records: Record, device: torch.device
) -> Record:
    """Time those of `works` that `records` calls right."""
    longer = 5 if op is GRADIENT and device.type == "cuda" else 1  # The power limit takes a second to settle.
    right = {name: in_graph(work, device) for name, work in works.items() if records[name]["status"] == "ok"}
    for name, timing in measure(right, device, longer=longer).items():
        records[name] |= {"time": timing, "tflops": flops / timing["ms"] / 1e9}
    config = config_of(op, problem.shape, device)
    return {"shape": sizes_of(problem), "flops": flops, "config": config, "implementations": records}


def _forward_flops(problem: AttendProblem) -> int:
    return 2 * problem.batch * problem.queries * problem.heads * problem.k * (problem.dim + problem.value_dim)


def run_forward(problem: AttendProblem, device: torch.device) -> Record:
    """`sparse_attention` without gradients."""
    parts = sample_of((call := problem.inputs(device)).q)
    finding = attention_truth(call, parts).objection({name: picked(it, parts) for name, it in attend(call).items()})
    works: dict[str, Work] = {OURS: partial(attend, call)}
    return _record(problem, ATTEND, _forward_flops(problem), works, {OURS: verdict(finding)}, device)


def run_backward(problem: AttendProblem, device: torch.device) -> Record:
    """The backward operator alone, with both gradients, and cuDNN's from the same output."""
    parts = sample_of((call := problem.inputs(device)).q)
    out, lse = attend(call).values()
    grad_out, grad_lse = sampler(device, out.dtype, 99)(out.shape, 1), torch.zeros_like(lse)
    truth, sampled = attention_truth(call, parts, (grad_out, grad_lse)), only_in(grad_out, parts)

    def ours(grad_out: Tensor) -> list[Tensor]:
        given = call.q, *call.kv, call.indices, call.value_dim, call.scale
        gradients: list[Tensor] = operators.sparse_backward(out, lse, grad_out, grad_lse, [True, True], *given)
        return gradients

    def check(backward: Backward, truth: Truth) -> Record:
        """Every query adds to dkv, so for that a second run gives the others no gradient."""
        return verdict(truth.objection({"dq": picked(backward(grad_out)[0], parts), "dkv": backward(sampled)[1]}))

    records: Record = {OURS: check(ours, truth)}
    works: dict[str, Work] = {OURS: partial(ours, grad_out)}
    try:
        if peer := cudnn_backward(call, out, lse):
            records[CUDNN], works[CUDNN] = check(peer, truth.for_a_peer()), partial(peer, grad_out)
    except Exception as error:  # It compiles itself, and fails in many ways where it does not fit.
        records[CUDNN] = failure(error)
    return _record(problem, GRADIENT, BACKWARD_FLOPS * _forward_flops(problem), works, records, device)


def _score_flops(problem: ScoreProblem, first_pos: int) -> int:
    """Only the visible pairs count as work."""
    seen = (min((first_pos + query + 1) // problem.pool, problem.keys) for query in range(problem.queries))
    return 2 * problem.batch * sum(seen) * problem.heads * problem.dim


def run_scores(problem: ScoreProblem, device: torch.device) -> Record:
    """`index_scores`."""
    call = problem.inputs(device)
    flops = _score_flops(problem, call.first_pos)
    parts = sample_of(call.q)
    finding = score_truth(call, parts).objection({"scores": picked(score(call), parts)})
    return _record(problem, SCORE, flops, {OURS: partial(score, call)}, {OURS: verdict(finding)}, device)


def run_fp8_scores(sizes: ScoreProblem, device: torch.device) -> Record:
    """The same in FP8, and DeepGEMM's on the same codes and scales."""
    call, scales = (problem := FP8ScoreProblem(sizes)).inputs(device)
    truth = score_truth(call, parts := sample_of(call.q), scales)

    def check(scores: Tensor) -> Record:
        return verdict(truth.objection({"scores": picked(scores, parts)}))

    records: Record = {OURS: check(score(call, scales))}
    works: dict[str, Work] = {OURS: partial(score, call, scales)}
    try:
        if peer := deepgemm_scores(call, scales):
            records[DEEPGEMM], works[DEEPGEMM] = check(peer()), peer
    except Exception as error:  # It compiles itself, and needs nvcc for that.
        records[DEEPGEMM] = failure(error)
    flops = _score_flops(sizes, call.first_pos)
    return _record(replace(sizes, dtype=problem.dtype), SCORE, flops, works, records, device)
