"""The shortcuts of `simulate plan` against the full simulation: `python benchmarks/simulator_plan.py FILE`.

It needs no GPU, and takes about five minutes.
"""

import gc
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sparsemesh.core.atomic import write_file
from sparsemesh.sim import Topology, load_topology
from sparsemesh.sim.api import run_job
from sparsemesh.sim.compute.routing import Assumption
from sparsemesh.sim.planner.depth import depths_of
from sparsemesh.sim.planner.step import Prediction, Recipe, make_learner, predict, warm_up
from sparsemesh.sim.planner.stretches import busy_between
from sparsemesh.sim.ranks.rank import Terms
from sparsemesh.tools.bench.report import FORMAT_VERSION
from sparsemesh.tools.machine import describe
from sparsemesh.tools.output import to_json
from sparsemesh.trial.models import QWEN, config_of
from sparsemesh.trial.split import Split

LAYERS, TOPOLOGY = 12, "h100-2x8"
CASES = [
    (Split(dp=16), Recipe(16, 4096), 1),
    (Split(dp=2, ep=8), Recipe(16, 4096), 1),
    (Split(ep=16), Recipe(16, 8192, host_seconds=0), 1),
    (Split(cp=4, ep=4), Recipe(8, 16384), 2),
]


def in_full(config: Any, topology: Topology, split: Split, recipe: Recipe, passes: int) -> Prediction:
    """A whole step, with every rank, layer and pass. Time and memory are the worst rank's."""

    def program() -> tuple[float, float, int]:
        learner, origin = make_learner(config, split, recipe), torch.cuda.Event()
        batch = torch.zeros(1, recipe.seq_len, dtype=torch.int64, device="cuda").expand(recipe.batch_size, -1)
        warm_up(learner)
        torch.distributed.barrier()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        (start := torch.cuda.Event()).record()
        learner.backward(batch, passes)
        learner.update()
        torch.cuda.synchronize()
        (end := torch.cuda.Event()).record()
        return origin.elapsed_time(start) / 1e3, origin.elapsed_time(end) / 1e3, torch.cuda.max_memory_allocated()

    result = run_job(program, topology, split.ranks, Terms(False, Assumption("even"), host_seconds=recipe.host_seconds))
    starts, ends, peaks = zip(*result.returns, strict=True)
    return Prediction(max(ends) - min(starts), *busy_between(result.op_log, starts[0], ends[0]), max(peaks), 0, [])


def by_shortcut(config: Any, topology: Topology, split: Split, recipe: Recipe, passes: int) -> Prediction:
    """As the command does it."""
    with torch.device("meta"):
        depths = depths_of(AutoModelForCausalLM.from_config(config))
    return predict(depths, topology, split, recipe, passes)


def main(output: Path) -> None:
    """Write the result to `output`."""
    result = {"format": FORMAT_VERSION, "benchmark": "plan", "machine": describe(torch.device("cpu"))}
    result |= {"model": QWEN, "layers": LAYERS, "topology": TOPOLOGY, "rows": []}
    gc.freeze()
    for split, recipe, passes in CASES:
        row = split._asdict() | asdict(recipe) | {"passes": passes}
        for way in (by_shortcut, in_full):
            found = way(config_of(QWEN, num_hidden_layers=LAYERS), load_topology(TOPOLOGY), split, recipe, passes)
            row[way.__name__] = {"seconds": found.seconds, "exposed": found.exposed, "peak_bytes": found.peak_bytes}
        result["rows"].append(row)
        print(row, flush=True)
        write_file(output, to_json(result) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
