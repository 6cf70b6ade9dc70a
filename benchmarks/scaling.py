"""Time and memory at ten times `granite`'s tokens: `python benchmarks/scaling.py FILE`, on a GPU."""

import sys
from functools import partial
from pathlib import Path

import torch

from sparsemesh import fused_moe
from sparsemesh.bench.moe import step
from sparsemesh.bench.report import FORMAT_VERSION
from sparsemesh.bench.timing import Work, captured, measure
from sparsemesh.bench.workloads import WORKLOADS, make_inputs
from sparsemesh.cli.output import to_json
from sparsemesh.machine import describe

GPU = torch.device("cuda", 0)


def repeated(times: int) -> tuple[int, Work]:
    """The number of tokens, and forward+backward on them. The real routing repeats, and the values do not."""
    inputs, _ = make_inputs(WORKLOADS["granite"], GPU)
    x, upstream = (torch.randn_like(inputs.x.repeat(times, 1)) for _ in range(2))
    inputs = inputs._replace(x=x, indices=inputs.indices.repeat(times, 1), weights=inputs.weights.repeat(times, 1))
    return len(x), partial(step, fused_moe, inputs, upstream, True)


def peak_bytes(work: Work) -> int:
    """The most that it holds at once, beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def main(output: Path) -> None:
    """Write the result to `output`."""
    works = dict(map(repeated, (1, 10)))
    peaks = {tokens: peak_bytes(work) for tokens, work in works.items()}
    times = measure({str(tokens): captured(work) for tokens, work in works.items()}, GPU)
    runs = [{"tokens": tokens, "peak_bytes": peaks[tokens], **times[str(tokens)]} for tokens in works]
    result = {"format": FORMAT_VERSION, "benchmark": "scaling", "machine": describe(GPU), "runs": runs}
    output.write_text(to_json(result) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
