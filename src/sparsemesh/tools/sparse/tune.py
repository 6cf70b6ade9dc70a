"""Sparse attention as the tuner sees it: one job for each op of a model, and for scoring each number of keys."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from sparsemesh.core.devices import gpu_of
from sparsemesh.selection.api import MAX_POOL
from sparsemesh.selection.configs import bucket_of
from sparsemesh.sparse.operators import SCORES_AT_ONCE
from sparsemesh.sparse.problem import WIDEST_INDEX_KEY, WIDEST_REST, WIDEST_VALUE
from sparsemesh.tools.sparse.cases import AttendProblem, GradientProblem, PoolProblem, Problem, ScoreProblem
from sparsemesh.tools.sparse.fp8_cases import FP8ScoreProblem
from sparsemesh.tools.sparse.probe import SparseProbe
from sparsemesh.tools.tune.sweep import Sweep, parse_sizes

SIZES = "HEADS,DIM,VALUE_DIM,K,INDEX_HEADS,INDEX_DIM,POOL"
MOST_QUERIES, MOST_POOLS = 4096, 2**18
"""In one call that is tuned. By then the GPU has long been full, and the nearest row stands for larger ones."""
MOST_KEYS = 2**24
CACHE_PER_LIST, MOST_K, MOST_HEADS = 16, 2**16, 1024
_COPIES, _BRIEF_QUERIES, _BRIEF_SCORES = 8, 64, 2**21


class Model(NamedTuple):
    """The sizes of a model's sparse attention."""

    heads: int
    dim: int
    value_dim: int
    k: int
    """The width of a list of indices, a tail included."""
    index_heads: int
    index_dim: int
    pool: int


MODELS = {
    "deepseek-v3.2": Model(128, 576, 512, 2048, 64, 128, 1),
    "glm-5": Model(64, 576, 512, 2048, 32, 128, 1),
    "glm5-next": Model(64, 512, 512, 2063, 32, 128, 16),
}
"""The defaults of transformers' `deepseek_v32`, `glm_moe_dsa` and `glm5_next`."""


def parse_model(text: str) -> Model:
    """From a name, or from seven sizes."""
    if text in MODELS:
        return MODELS[text]
    if not (sizes := parse_sizes(text, len(Model._fields))):
        raise ValueError(
            f"--sparse must be one of {', '.join(MODELS)}, or the positive integers {SIZES}, "
            f"such as 64,576,512,2051,32,128,4; got {text!r}"
        )
    model = Model(*sizes)
    limits = {
        "HEADS": (model.heads, 1, MOST_HEADS),
        "VALUE_DIM": (model.value_dim, 1, WIDEST_VALUE),
        "DIM": (model.dim, model.value_dim, model.value_dim + WIDEST_REST),
        "K": (model.k, 1, MOST_K),
        "INDEX_HEADS": (model.index_heads, 1, MOST_HEADS),
        "INDEX_DIM": (model.index_dim, 1, WIDEST_INDEX_KEY),
        "POOL": (model.pool, 1, MAX_POOL),
    }
    for name, (size, least, most) in limits.items():
        if not least <= size <= most:
            raise ValueError(f"--sparse is {SIZES}, and {name} must be from {least} to {most}; got {size}")
    return model


@dataclass(frozen=True)
class SparseJob:
    """One op at several token counts."""

    title: str
    tokens: tuple[int, ...]
    problems: tuple[Problem | FP8ScoreProblem, ...]
    """One for each count."""
    probe: SparseProbe
    multi_rank: bool = False

    def __str__(self) -> str:
        return self.title

    @property
    def shapes(self) -> list[Any]:
        """One for each count."""
        return [problem.shape for problem in self.problems]

    def launches(self, shape: Any, device: torch.device) -> dict[str, list[Callable[[Any], object]]]:
        """Each call has its own inputs, which are therefore not in L2."""
        problem = self.problems[self.shapes.index(shape)]
        seeds = range(_COPIES if _is_brief(problem) and device.type == "cuda" else 1)
        copies: list[Any] = [problem.inputs(device, seed) for seed in seeds]
        return {"random": [partial(problem.launch, inputs, gpu=gpu_of(device)) for inputs in copies]}


def _is_brief(problem: Problem | FP8ScoreProblem) -> bool:
    """A call for decoding is shorter than the launch of a graph, so a graph holds several."""
    if isinstance(problem, FP8ScoreProblem):
        return _is_brief(problem.sizes)
    if isinstance(problem, PoolProblem):
        return problem.tokens * problem.dim <= 4 * _BRIEF_SCORES
    if isinstance(problem, ScoreProblem):
        return problem.queries * problem.keys <= _BRIEF_SCORES
    return problem.queries <= _BRIEF_QUERIES


def buckets(counts: Sequence[int], most: int) -> tuple[int, ...]:
    """The powers of two that the operators look these counts up as, cut to `most`."""
    return tuple(sorted({min(bucket_of(count), most) for count in counts}))


def _pool_job(model: Model, sweep: Sweep) -> SparseJob:
    pools = buckets([max(count // model.pool, 1) for count in sweep.tokens], MOST_POOLS)
    problems = tuple(PoolProblem(1, count * model.pool, model.pool, model.index_dim, sweep.dtype) for count in pools)
    probe = SparseProbe((replace(problems[0], batch=2, tokens=(5 if sweep.interpreted else 1001) * model.pool + 1),))
    counts = tuple(problem.tokens for problem in problems)
    return SparseJob(f"keys of {model.index_dim} in pools of {model.pool}", counts, problems, probe)


def _score_job(model: Model, keys: int, fp8: bool, sweep: Sweep) -> SparseJob:
    """Every key is visible, so that a row's time stands for a known number of FLOPs."""
    counts = buckets(sweep.tokens, min(MOST_QUERIES, SCORES_AT_ONCE // 4 // keys))
    one = ScoreProblem(1, 1, keys, model.index_heads, keys * model.pool, model.index_dim, model.pool, None, sweep.dtype)
    queries, length = (3, 48) if sweep.interpreted else (301, 2048)
    checked = replace(one, queries=queries, keys=length, first_pos=length * model.pool // 2)
    timed = tuple(replace(one, queries=count, hard=False) for count in counts)
    title = f"{model.index_heads} heads of {model.index_dim} on {keys} keys"
    if fp8:
        probe = SparseProbe((FP8ScoreProblem(checked),))
        return SparseJob(f"{title} in FP8", counts, tuple(map(FP8ScoreProblem, timed)), probe)
    return SparseJob(title, counts, timed, SparseProbe((checked,)))


def _attention_job(model: Model, backward: bool, sweep: Sweep) -> SparseJob:
    """The probe has few queries, whose lists are split, and many, whose lists are not."""
    kind, counts = GradientProblem if backward else AttendProblem, buckets(sweep.tokens, MOST_QUERIES)
    one = kind(1, 1, CACHE_PER_LIST * model.k, model.k, model.heads, model.dim, model.value_dim, None, sweep.dtype)
    probe = SparseProbe(tuple(replace(one, queries=queries) for queries in ((3,) if sweep.interpreted else (5, 601))))
    title = f"k={model.k}, {model.heads} heads of {model.dim}/{model.value_dim}"
    return SparseJob(title, counts, tuple(replace(one, queries=count, hard=False) for count in counts), probe)


def sparse_jobs(models: Sequence[Model], lengths: Sequence[int], sweep: Sweep, fp8: bool = False) -> list[SparseJob]:
    """Each op of each model, and scoring at each of `lengths`, in FP8 if `fp8`."""
    if max(lengths) > MOST_KEYS:
        raise ValueError(f"with --sparse, --scores is at most {MOST_KEYS}; got {max(lengths)}")

    def jobs_of(model: Model) -> Iterator[SparseJob]:
        if not all(sweep.backward):
            yield from [_pool_job(model, sweep)] if model.pool > 1 else []
            yield from (_score_job(model, keys, fp8, sweep) for keys in buckets(lengths, MOST_KEYS))
        yield from (_attention_job(model, is_backward, sweep) for is_backward in sweep.backward)

    # Models that differ only in what an op's shape leaves out would write the same rows.
    return list({(job.probe.op, job.title): job for model in models for job in jobs_of(model)}.values())
