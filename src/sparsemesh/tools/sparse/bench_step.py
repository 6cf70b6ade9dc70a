"""One whole decode step as one CUDA graph: score, select, attend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsemesh.selection import reference
from sparsemesh.selection.api import select_pools
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import SELECT
from sparsemesh.sparse import api
from sparsemesh.tools.bench.report import OURS, Record, verdict
from sparsemesh.tools.bench.timing import in_graph, measure
from sparsemesh.tools.sparse.bench_ops import attend, config_of, score, sizes_of
from sparsemesh.tools.sparse.cases import AttendProblem, ScoreProblem
from sparsemesh.tools.sparse.truth import attention_truth, score_truth

_THE_QUERY = [(slice(0, 1), slice(0, 1))]


@dataclass(frozen=True)
class Step:
    """One sequence's newest token, with room for `tokens` in its caches."""

    tokens: int
    pool: int
    select_k: int
    index_heads: int
    heads: int
    index_dim: int = 128
    dim: int = 576
    value_dim: int = 512
    dtype: torch.dtype = torch.bfloat16


def run_step(step: Step, device: torch.device) -> Record:
    """The graph is captured halfway through the cache, and is checked and timed at its end. Each part is timed too."""
    pool, select_k, dtype = step.pool, step.select_k, step.dtype
    width, pools = select_k * pool + pool - 1, step.tokens // pool
    indexer = ScoreProblem(1, 1, pools, step.index_heads, (step.tokens // 2,), step.index_dim, pool, None, dtype)
    attender = AttendProblem(1, 1, step.tokens, width, step.heads, step.dim, step.value_dim, None, dtype, hard=False)
    scoring, call = indexer.inputs(device), attender.inputs(device, seed=1)
    position = scoring.positions
    assert position is not None
    latest: dict[str, Tensor] = {}

    def whole() -> None:
        tokens = api.select_keys(
            scoring.q, scoring.keys.pages, scoring.weights, select_k, first_pos=position, pool=pool
        )
        latest.update(attend(call._replace(indices=tokens)), tokens=tokens)

    replay = in_graph(whole, device)
    position.fill_(step.tokens - 2)  # The tail is then as long as it gets, so that every index is valid.
    replay()
    scores, chosen = score(scoring), call._replace(indices=latest["tokens"].clone())
    finding = score_truth(scoring, _THE_QUERY).objection({"scores": scores})
    if not torch.equal(chosen.indices, reference.select_pools(scores, select_k, pool=pool, first_pos=position)):
        finding = finding or "the tokens are not those of the best pools"
    finding = finding or attention_truth(chosen, _THE_QUERY).objection({name: latest[name] for name in ("out", "lse")})

    ours = verdict(finding)
    if not finding:
        # `parts` stays alive: a graph does not hold on to the tensors that it reads.
        parts = {
            "score": lambda: score(scoring),
            "select": lambda: select_pools(scores, select_k, pool=pool, first_pos=position),
            "attend": lambda: attend(chosen),
        }
        times = measure({"whole": replay} | {name: in_graph(work, device) for name, work in parts.items()}, device)
        ours |= {"time": times.pop("whole"), "parts": times}
    configs = {
        "score": config_of(indexer.op, indexer.shape, device),
        "select": config_of(SELECT, SelectShape(1, indexer.shape.keys, select_k), device),
        "attend": config_of(attender.op, attender.shape, device),
    }
    return {"shape": sizes_of(step), "configs": configs, "implementations": {OURS: ours}}
