"""The workloads of sparse attention, and what others have published for them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.sparse.bench_families import LAYER_MODELS
from sparsemesh.tools.sparse.bench_loss import run_taught_layer
from sparsemesh.tools.sparse.bench_ops import run_backward, run_forward, run_fp8_scores, run_scores
from sparsemesh.tools.sparse.bench_step import Step, run_step
from sparsemesh.tools.sparse.bench_stock import Race, run_layer
from sparsemesh.tools.sparse.cases import AttendProblem, ScoreProblem
from sparsemesh.tools.sparse.grouped.bench import run_grouped
from sparsemesh.tools.sparse.grouped.cases import GROUPED_MODELS, GroupedSizes

Workload = Callable[[torch.device], Record]

_PREFILL = AttendProblem(1, 4096, 32768, 2048, 128, hard=False)
_SCORES = ScoreProblem(1, 4096, 32768, 64, first_pos=32768 - 4096, hard=False)
WORKLOADS: dict[str, Workload] = {
    "prefill": partial(run_forward, _PREFILL),
    "backward": partial(run_backward, _PREFILL),
    "backward-64": partial(run_backward, replace(_PREFILL, heads=64)),
    "decode": partial(run_forward, AttendProblem(128, 2, 32768, 2048, 128, page=64, hard=False)),
    "scores": partial(run_scores, _SCORES),
    "scores-fp8": partial(run_fp8_scores, _SCORES),
    "step": partial(run_step, Step(tokens=2**20, pool=4, select_k=512, index_heads=32, heads=64)),
    "layer": partial(run_layer, Race(top_k=2048, step=1024, longest=131072)),
    "training-layer": partial(run_layer, Race(top_k=2048, step=1024, longest=65536, backward=True)),
    **{f"{name}-layer": partial(run_layer, Race(2048, 1024, 65536, True, model=name)) for name in LAYER_MODELS},
    "indexer-loss-layer": partial(run_taught_layer, 32768, False),
    **{f"grouped-{name}": partial(run_grouped, sizes) for name, sizes in GROUPED_MODELS.items()},
}


def _shrunk(sizes: GroupedSizes) -> GroupedSizes:
    n, block = (3, 16) if sizes.block > 1 else (11, 1)
    return replace(sizes, queries=130, tokens=130, heads=8, dim=16, n=n, block=block, dtype=torch.float16)


_SMALL = partial(AttendProblem, tokens=64, k=16, heads=4, dim=48, value_dim=32, dtype=torch.float16, hard=False)
_FEW_SCORES = ScoreProblem(1, 40, 64, 8, 24, dim=32, dtype=torch.float16, hard=False)
TINY: dict[str, Workload] = {
    "tiny-prefill": partial(run_forward, _SMALL(1, 40)),
    "tiny-backward": partial(run_backward, _SMALL(1, 40)),
    "tiny-backward-64": partial(run_backward, _SMALL(1, 40, heads=2)),
    "tiny-decode": partial(run_forward, _SMALL(3, 2, page=16)),
    "tiny-scores": partial(run_scores, _FEW_SCORES),
    "tiny-scores-fp8": partial(run_fp8_scores, _FEW_SCORES),
    "tiny-step": partial(run_step, Step(256, 4, 8, 8, 4, index_dim=32, dim=48, value_dim=32, dtype=torch.float16)),
    "tiny-layer": partial(run_layer, Race(top_k=16, step=16, longest=64, tiny=True)),
    "tiny-training-layer": partial(run_layer, Race(top_k=16, step=16, longest=32, backward=True, tiny=True)),
    **{f"tiny-{name}-layer": partial(run_layer, Race(16, 32, 32, True, True, name)) for name in LAYER_MODELS},
    "tiny-indexer-loss-layer": partial(run_taught_layer, 32, True),
    # FlexAttention has no backward on a CPU.
    **{
        f"tiny-grouped-{name}": partial(run_grouped, _shrunk(sizes), backward=False)
        for name, sizes in GROUPED_MODELS.items()
    },
}
"""The same at sizes for a CPU, to try the benchmark itself."""

PUBLISHED = {
    "prefill": "FlashMLA: up to 640, on an H800",
    "decode": "FlashMLA: 410, on an H800",
}
"""In TFLOP/s, by their authors, at sizes of their own."""
