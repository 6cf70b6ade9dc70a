"""The trial's step on one GPU, to hold `simulate plan` against: `python benchmarks/simulator_step.py FILE`.

It times single ops and whole steps, in about half a minute. With `--profile` before FILE it lists the steps'
kernels instead, since the profiler leaves every later launch slower. The file is rewritten after each part.
`simulator_compute.py` puts the predictions beside these figures, and needs no GPU.
"""

import gc
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import simulator_ops
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from sparsemesh.core.atomic import write_file
from sparsemesh.sim.planner.step import Recipe, make_learner
from sparsemesh.tools.bench.report import FORMAT_VERSION, Record
from sparsemesh.tools.bench.timing import flush_buffer, time_calls
from sparsemesh.tools.machine import describe
from sparsemesh.tools.output import to_json
from sparsemesh.trial.models import GRANITE, QWEN, config_of
from sparsemesh.trial.split import Split
from sparsemesh.trial.step import Learner

GPU = torch.device("cuda", 0)
STEPS = 3
SHALLOW_QWEN, OLMOE, MIXTRAL = f"{QWEN}, 4 layers", "olmoe-shape, 4 layers", "mixtral-shape, 2 layers"
CONFIGS = {
    GRANITE: partial(config_of, GRANITE),
    SHALLOW_QWEN: partial(config_of, QWEN, num_hidden_layers=4),
    OLMOE: partial(AutoConfig.for_model, "olmoe", intermediate_size=1024, num_hidden_layers=4),
    MIXTRAL: partial(AutoConfig.for_model, "mixtral", num_hidden_layers=2),
}
# A model, the recipe's options, and batches. At 128 tokens the time is the host's.
CASES: list[tuple[str, Record, list[tuple[int, int]]]] = [
    (GRANITE, {}, [(4, 4096), (1, 16384), (1, 8192), (1, 4096), (1, 128)]),
    (SHALLOW_QWEN, {}, [(1, 8192), (2, 2048), (1, 128)]),
    (OLMOE, {}, [(4, 4096), (1, 128)]),
    (MIXTRAL, {}, [(1, 16384), (2, 2048)]),
    (GRANITE, {"checkpointing": True}, [(2, 16384), (1, 4096)]),
    (GRANITE, {"master_weights": True}, [(4, 4096), (1, 2048)]),
]
PROFILED = 3
"""So many of the first cases, each on its first batch."""


def _step(learner: Learner, tokens: torch.Tensor) -> float:
    began = time.perf_counter()
    loss = learner.backward(tokens)
    learner.update()
    loss.item()
    return 1e3 * (time.perf_counter() - began)


def _kernel(name: str) -> str:
    """Without its namespaces and template arguments."""
    return re.split(r"[<(]", re.sub(r"^void |\(anonymous namespace\)::", "", name))[0].rpartition("::")[2][:48]


def _profile(learner: Learner, tokens: torch.Tensor) -> list[Record]:
    """The kernels of one step, by the innermost op that launched them."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        _step(learner, tokens)
    found = defaultdict(list)
    for event in profiler.events():
        for kernel in event.kernels:
            found[event.name.rpartition("::")[2], _kernel(kernel.name)].append(kernel.duration / 1e3)
    rows = [{"op": op, "kernel": kernel, "calls": len(ms), "ms": sum(ms)} for (op, kernel), ms in found.items()]
    return sorted(rows, key=lambda row: -row["ms"])


def _learner(name: str, options: Record) -> Learner:
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    if options.get("master_weights") and not dist.is_initialized():  # FSDP2 does the casting.
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    return make_learner(CONFIGS[name](), Split(), Recipe(0, 0, **options))


def _tokens(learner: Learner, batch: tuple[int, int]) -> torch.Tensor:
    return torch.randint(learner.model.config.vocab_size, batch, device=GPU)


def _time_steps(learner: Learner, batch: tuple[int, int]) -> Record:
    tokens = _tokens(learner, batch)
    _step(learner, tokens)
    torch.cuda.reset_peak_memory_stats()
    ms = statistics.median(_step(learner, tokens) for _ in range(STEPS))
    return {"batch_size": batch[0], "seq_len": batch[1], "ms": ms, "peak_bytes": torch.cuda.max_memory_allocated()}


def timings() -> Iterator[Record]:
    """All that has been timed so far."""
    flush, steps = flush_buffer(GPU), []
    ops = {name: statistics.median(time_calls(make(), 12, flush)[2:]) for name, make in simulator_ops.CASES.items()}
    del flush
    for name, options, batches in CASES:
        learner = _learner(name, options)
        for batch in batches:
            steps.append({"model": name, "options": options} | _time_steps(learner, batch))
            yield {"ops": ops, "steps": steps}
        del learner
    if dist.is_initialized():
        dist.destroy_process_group()


def profiles() -> Iterator[Record]:
    """All that has been profiled so far."""
    found = []
    for name, options, (batch, *_) in CASES[:PROFILED]:
        learner = _learner(name, options)
        _step(learner, tokens := _tokens(learner, batch))
        found.append({"model": name, "batch_size": batch[0], "seq_len": batch[1], "kernels": _profile(learner, tokens)})
        yield {"profiles": found}
        del learner


if __name__ == "__main__":
    if sys.argv[1:-1] not in ([], ["--profile"]) or len(sys.argv) < 2 or sys.argv[-1].startswith("-"):
        sys.exit("give the file to write: python benchmarks/simulator_step.py [--profile] FILE")
    heading = {"format": FORMAT_VERSION, "benchmark": "step", "machine": describe(GPU)}
    for count, part in enumerate(profiles() if len(sys.argv) == 3 else timings(), start=1):
        write_file(sys.argv[-1], to_json(heading | part) + "\n")
        print(f"{count} done", flush=True)
