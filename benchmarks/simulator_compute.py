"""The simulator's compute model against the H100's stored results: `python benchmarks/simulator_compute.py FILE`.

It needs no GPU. Each case is the benchmark's own code, simulated on shapes alone.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dense
import simulator_ops
import simulator_step
import torch
from simulator_plan import by_shortcut

import sparsemesh
from sparsemesh.core.atomic import write_file
from sparsemesh.sim import load_topology
from sparsemesh.sim.planner.step import Recipe, simulate_step
from sparsemesh.tools.bench.report import FORMAT_VERSION, OURS, Record
from sparsemesh.tools.bench.timing import Work
from sparsemesh.tools.machine import describe
from sparsemesh.tools.moe.bench import step
from sparsemesh.tools.moe.workloads import WORKLOADS
from sparsemesh.tools.output import to_json
from sparsemesh.trial.models import load_model
from sparsemesh.trial.split import Split

RESULTS = Path(__file__).parent / "results"
PHASES = {"forward": "forward", "forward_backward": "forward+backward"}
# The profiler names the innermost op, and the simulator the outermost, so they are compared by family.
FAMILIES = {
    "experts": r"moe_|^_Layer$",  # An eager forward is an autograd Function, and no op.
    "matmuls": r"^(add|b)?mm$",
    "attention": r"attention",
    "softmax and loss": r"softmax|nll_loss",
    "clipping and AdamW": r"_foreach_|_fused_",
    "sums and topk": r"^(sum|mean|topk)$",
    "pointwise ops and copies": r"",
}
OVERHEADS = ("Activity Buffer Request", "Command Buffer Full")
"""The profiler's own events. Each lists the kernels of the op that it interrupted a second time."""


class Case(NamedTuple):
    """`make` prepares the work, and is not timed."""

    kind: str
    name: str
    make: Callable[[], Work]
    ms: float
    peak_bytes: int | None = None


def _stored(name: str) -> Record:
    return json.loads((RESULTS / name).read_text())


def _moe(name: str, phase: str) -> Work:
    workload = WORKLOADS[name]
    return partial(step, workload.case(torch.device("cpu")), sparsemesh.fused_moe, phase, workload.backward)


def _model(name: str, shape: Record) -> Work:
    model = load_model(name, torch.device("cpu"), torch.bfloat16, OURS)
    tokens = torch.randint(1000, (shape["batch_size"], shape["seq_len"]))
    return lambda: model(tokens, labels=tokens, use_cache=False).loss.backward()


def cases() -> Iterator[Case]:
    """All that has been measured."""
    for kind, times in _stored("dense-h100.json")["times"].items():
        yield from (Case(kind, name, dense.CASES[kind][name], time["ms"]) for name, time in times.items())
    for name, ms in _stored("step-h100.json")["ops"].items():
        yield Case("single ops", name, simulator_ops.CASES[name], ms)
    for name, workload in _stored("moe-h100.json")["workloads"].items():
        for phase, words in PHASES.items():
            if time := workload["implementations"][OURS].get(phase):
                yield Case("fused_moe", f"{name}, {words}", partial(_moe, name, phase), time["ms"])
    for name, workload in _stored("model-h100.json")["workloads"].items():
        run, make = workload["implementations"][OURS], partial(_model, name, workload["shape"])
        yield Case("whole model", f"{name}, forward+backward", make, run["forward_backward"]["ms"], run["peak_bytes"])


def predict(make: Callable[[], Work]) -> tuple[float, int]:
    """The milliseconds of one call, and the peak of memory."""

    def program() -> tuple[float, int]:
        work, start, end = make(), torch.cuda.Event(), torch.cuda.Event()
        torch.cuda.reset_peak_memory_stats()
        start.record()
        work()
        end.record()
        return start.elapsed_time(end), torch.cuda.max_memory_allocated()

    return sparsemesh.simulate(program, "h100-8", ranks=1, values=False).returns[0]


def _by_family(times: Iterable[tuple[str, float]]) -> Counter[str]:
    sums = Counter(dict.fromkeys(FAMILIES, 0))
    for op, ms in times:
        sums[next(family for family, pattern in FAMILIES.items() if re.search(pattern, op))] += ms
    return sums


def _case(measured: Record) -> tuple[Any, ...]:
    recipe = Recipe(measured["batch_size"], measured["seq_len"], **measured.get("options", {}))
    return simulator_step.CONFIGS[measured["model"]](), load_topology("h100-8"), Split(), recipe, 1


def predict_step(measured: Record) -> Record:
    """What `simulate plan` says of a step that `simulator_step.py` timed."""
    found = by_shortcut(*_case(measured))
    times = {"predicted_ms": 1e3 * found.seconds, "compute_ms": 1e3 * found.compute}
    return measured | times | {"predicted_bytes": found.peak_bytes}


def predict_kernels(profile: Record) -> Record:
    """The same for one that it profiled."""
    result = simulate_step(*_case(profile))
    ops = (op for op in result.op_log if op.start >= result.returns[0].began)
    kernels = (kernel for kernel in profile["kernels"] if kernel["op"] not in OVERHEADS)
    return {key: value for key, value in profile.items() if key != "kernels"} | {
        "families": _by_family((kernel["op"], kernel["ms"]) for kernel in kernels),
        "predicted_families": _by_family((op.op, 1e3 * (op.end - op.start)) for op in ops),
    }


def main(output: Path) -> None:
    """Write the result to `output`."""
    rows = []
    for case in cases():
        ms, peak = predict(case.make)
        row = {"kind": case.kind, "name": case.name, "ms": case.ms, "predicted_ms": ms}
        rows.append(row | ({"peak_bytes": case.peak_bytes, "predicted_bytes": peak} if case.peak_bytes else {}))
        print(rows[-1], flush=True)
    result = {"format": FORMAT_VERSION, "benchmark": "compute", "machine": describe(torch.device("cpu")), "rows": rows}
    result["steps"] = list(map(predict_step, _stored("step-h100.json")["steps"]))
    result["profiles"] = list(map(predict_kernels, _stored("step-kernels-h100.json")["profiles"]))
    write_file(output, to_json(result) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
