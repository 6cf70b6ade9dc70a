"""Split forward+backward into its steps, for us and for SonicMoE: `python benchmarks/moe_steps.py FILE`, on a GPU.

Kernels overlap, so a step's time runs from the end of the kernel before it to its own end.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import typer
from torch.profiler import ProfilerActivity, profile

from sparsemesh import fused_moe
from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.bench.timing import LEAST_TURNS, calls_a_turn, captured, flush_buffer, measure, time_calls
from sparsemesh.tools.machine import version_of
from sparsemesh.tools.moe.peers import PEERS
from sparsemesh.tools.moe.workloads import TRAINING_SET, Workload

GPU = torch.device("cuda", 0)
GEMM = re.compile(r"^(up|project|activation_backward|weight_gradient)$|gemm", re.IGNORECASE)
COMBINE = re.compile(r"^combine$|token_gather_sum")
FLUSH = re.compile(r"FillFunctor<unsigned char>")
# The GEMMs, in the order in which each launches them.
ORDER = {
    OURS: ("up", "down", "activation", "d down", "d gate_up", "d x"),
    "sonicmoe": ("up", "down", "activation", "d down", "d x", "d gate_up"),
}


def ceilings() -> dict[str, float]:
    """FLOPs a microsecond in a large cuBLAS GEMM, and bytes in a large copy. The copy's turns let the GPU cool."""
    square, rows = (torch.randn(size, 8192, device=GPU, dtype=torch.bfloat16) for size in (8192, 65536))
    out = torch.empty_like(rows)
    found = measure({"flops": lambda: square @ square, "bytes": partial(out.copy_, rows)}, GPU)
    return {"flops": 2 * 8192**3 / found["flops"]["ms"] / 1e3, "bytes": 2 * rows.nbytes / found["bytes"]["ms"] / 1e3}


def floors(workload: Workload, rates: Mapping[str, float]) -> dict[str, float]:
    """Each step's microseconds if it only did its FLOPs, or only moved each input and output once: the larger."""
    rows, width, inner = workload.tokens * workload.top_k, workload.model_width, workload.expert_width
    tokens, matrix = workload.tokens * width, workload.experts * width * inner
    hidden, results = rows * inner, rows * width
    needs = {  # GEMMs of rows x H x I, and 16-bit values
        "up": (2, tokens + 2 * matrix + 3 * hidden),
        "down": (1, hidden + matrix + results),
        "activation": (1, tokens + matrix + 5 * hidden),
        "d down": (1, tokens + hidden + matrix),
        "d gate_up": (2, tokens + 2 * hidden + 2 * matrix),
        "d x": (2, 2 * hidden + 2 * matrix + results),
        "combine": (0, 2 * (results + tokens)),
    }
    return {
        name: max(gemms * 2 * rows * width * inner / rates["flops"], 2 * values / rates["bytes"])
        for name, (gemms, values) in needs.items()
    }


def split(kernels: list[tuple[float, str]], turns: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Whose each call was, and the microseconds of its steps, from kernels' ends and names. A flush comes first."""
    starts = [at for at, (_, name) in enumerate(kernels) if FLUSH.search(name)]
    for who, (first, last) in zip(turns, pairwise([*starts, len(kernels)]), strict=True):
        steps, gemms = dict.fromkeys((*ORDER[who], "combine", "rest"), 0.0), iter(ORDER[who])
        for (began, _), (end, name) in pairwise(kernels[first:last]):
            step = next(gemms) if GEMM.search(name) else "combine" if COMBINE.search(name) else "rest"
            steps[step] += end - began
        assert all(steps.values()), kernels[first:last]
        yield who, steps


def profile_workload(workload: Workload) -> dict[str, dict[str, float]]:
    """The median of each step. The implementations take turns, as in the benchmark."""
    case = workload.case(GPU)
    layers = {OURS: fused_moe} | ({"sonicmoe": PEERS["sonicmoe"].load(True)} if version_of("sonic-moe") else {})
    works = {name: partial(case.run, layer) for name, layer in layers.items()}
    for work in works.values():
        work()
    graphs, flush = {name: captured(work) for name, work in works.items()}, flush_buffer(GPU)
    calls = calls_a_turn(min(time_calls(graphs[OURS], 2, flush)))
    turns = [name for name in list(graphs) * 2 * LEAST_TURNS for _ in range(calls)]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for name in turns:
            flush.fill_(1)
            graphs[name]()
        torch.cuda.synchronize()
    on_device = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    found = list(split(sorted((event.time_range.end, event.name) for event in on_device), turns))
    return {
        name: {key: median(steps[key] for who, steps in found if who == name) for key in found[0][1]} for name in graphs
    }


def main(output: Path) -> None:
    """Write the result to `output`."""
    result, rates = new_result("kernels", GPU, output), ceilings()
    found = {name: profile_workload(sizes) | {"floor": floors(sizes, rates)} for name, sizes in TRAINING_SET.items()}
    save(result | {"per_microsecond": rates, "workloads": found}, output)


if __name__ == "__main__":
    typer.run(main)
