"""Count what one of 8 ranks launches in a step on collectives: `python benchmarks/launches.py COMMIT FILE`, on a GPU.

The ranks may share the GPU. The commit's package takes the same step beside ours, and both results are checked.
"""

import sys
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import typer
from against_commit import EARLIER, unpack
from torch.profiler import ProfilerActivity, profile

from sparsemesh.core.launch import Rank, RankError, plan_job, run_ranks
from sparsemesh.tools.bench.command import new_group_result, save
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.moe.parallel.bench import even_spread, wrongness
from sparsemesh.tools.moe.workloads import WORKLOADS

WORKLOAD, RANKS = WORKLOADS["qwen3-30b"], 8


def _count(folder: str, rank: Rank) -> None:
    """Kernels, copies and fills, by name."""
    sys.path.append(folder)
    spread, own, found = even_spread(WORKLOAD, RANKS, rank.device)[1], dist.get_rank(), {}
    expected, local = spread.cut(spread.whole.run(), own), replace(spread.share(own), options={})
    for name, package in (("now", OURS), ("earlier", EARLIER)):
        rank.begin(name)
        step = partial(local.run, import_module(package).ExpertParallel(WORKLOAD.experts))
        if finding := wrongness(step(), expected):
            raise RankError(f"{name}: {finding}")
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as seen:
            step()
            torch.cuda.synchronize()
        on_gpu = (each for each in seen.events() if each.device_type.name == "CUDA" and not each.is_user_annotation)
        found[name] = dict(Counter(each.name[:60] for each in on_gpu))
    rank.tell(found)


def main(commit: str, output: Path) -> None:
    """Write rank 0's counts to `output`."""
    result = new_group_result("launches", job := plan_job("nccl", RANKS, 240), output)
    with tempfile.TemporaryDirectory() as folder:
        unpack(commit, Path(folder))
        with run_ranks(job, partial(_count, folder)) as outcome:
            if outcome.fault:
                sys.exit(outcome.fault.message)
            save(result | {"earlier": commit, "shape": asdict(WORKLOAD), "launches": outcome.told[0][0]}, output)


if __name__ == "__main__":
    typer.run(main)
