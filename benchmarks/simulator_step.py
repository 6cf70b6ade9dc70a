"""The trial's step on one GPU, to hold `simulate plan` against: `python benchmarks/simulator_step.py FILE`.

It times whole steps, profiles one for each model, and times single ops. The file is rewritten after each part.
`simulator_compute.py` puts the predictions beside these figures, and needs no GPU.
"""

import gc
import re
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import simulator_ops
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh.bench.report import FORMAT_VERSION, Record
from sparsemesh.bench.timing import flush_buffer, time_calls
from sparsemesh.cli.output import to_json
from sparsemesh.machine import describe
from sparsemesh.trial.models import GRANITE, QWEN, config_of
from sparsemesh.trial.step import Learner, make_optimizer

GPU = torch.device("cuda", 0)
STEPS = 5
# The first batch is profiled. The last is so small that its time is the host's.
BATCHES = {
    GRANITE: [(4, 4096), (1, 16384), (1, 4096), (1, 128)],
    f"{QWEN}, 4 layers": [(1, 8192), (2, 2048), (1, 128)],
    "olmoe-shape, 4 layers": [(4, 4096), (1, 128)],
}


def config_for(name: str) -> Any:
    """The model of a key of `BATCHES`."""
    if name.startswith("olmoe"):
        return AutoConfig.for_model("olmoe", intermediate_size=1024, num_hidden_layers=4)
    return config_of(GRANITE) if name == GRANITE else config_of(QWEN, num_hidden_layers=4)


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


def _learner(name: str) -> Learner:
    torch.manual_seed(0)
    with GPU:
        model = AutoModelForCausalLM.from_config(
            config_for(name), dtype=torch.bfloat16, experts_implementation="sparsemesh"
        )
    return Learner(model.train(), make_optimizer(model, "AdamW", 1e-5))


def _tokens(learner: Learner, batch: tuple[int, int]) -> torch.Tensor:
    return torch.randint(learner.model.config.vocab_size, batch, device=GPU)


def _time_steps(learner: Learner, batch: tuple[int, int]) -> Record:
    tokens = _tokens(learner, batch)
    _step(learner, tokens)
    torch.cuda.reset_peak_memory_stats()
    ms = statistics.median(_step(learner, tokens) for _ in range(STEPS))
    return {"batch_size": batch[0], "seq_len": batch[1], "ms": ms, "peak_bytes": torch.cuda.max_memory_allocated()}


def main(output: Path) -> None:
    """Write the result to `output`."""
    began, flush = time.perf_counter(), flush_buffer(GPU)
    result = {"format": FORMAT_VERSION, "benchmark": "step", "machine": describe(GPU), "ops": {}, "steps": []}

    def keep(part: str) -> None:
        output.write_text(to_json(result) + "\n")
        print(f"{time.perf_counter() - began:.0f} s: {part}", flush=True)

    for name, make in simulator_ops.CASES.items():
        result["ops"][name] = statistics.median(time_calls(make(), 12, flush)[2:])
    keep("single ops")
    del flush
    for name, batches in BATCHES.items():
        learner = _learner(name)
        for batch in batches:
            result["steps"].append({"model": name} | _time_steps(learner, batch))
            keep(str(result["steps"][-1]))
        del learner
        gc.collect()
        torch.cuda.empty_cache()
    # Last, since the profiler leaves every later launch slower.
    for name, batches in BATCHES.items():
        learner = _learner(name)
        _step(learner, tokens := _tokens(learner, batches[0]))
        next(step for step in result["steps"] if step["model"] == name)["kernels"] = _profile(learner, tokens)
        keep(f"the profile of {name}")
        del learner
        gc.collect()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
