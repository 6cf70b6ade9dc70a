"""Time and memory at ten times `granite`'s tokens: `python benchmarks/scaling.py FILE`, on a GPU."""

from pathlib import Path

import torch
import typer

from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.tools.bench.timing import Work, captured, measure
from sparsemesh.tools.moe.cases import Case
from sparsemesh.tools.moe.workloads import WORKLOADS

GPU = torch.device("cuda", 0)


def repeated(times: int) -> tuple[int, Work]:
    """The number of tokens, and forward+backward on them. The real routing repeats, and the values do not."""
    case = WORKLOADS["granite"].case(GPU)
    x, upstream = (torch.randn_like(case.upstream.repeat(times, 1)) for _ in range(2))
    tensors = case.tensors | {"x": x, "weights": case.tensors["weights"].repeat(times, 1)}
    return len(x), Case(tensors, case.indices.repeat(times, 1), upstream).run


def peak_bytes(work: Work) -> int:
    """The most that it holds at once, beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def main(output: Path) -> None:
    """Write the result to `output`."""
    result = new_result("scaling", GPU, output)
    works = dict(map(repeated, (1, 10)))
    peaks = {tokens: peak_bytes(work) for tokens, work in works.items()}
    times = measure({str(tokens): captured(work) for tokens, work in works.items()}, GPU)
    runs = [{"tokens": tokens, "peak_bytes": peaks[tokens], **times[str(tokens)]} for tokens in works]
    save(result | {"runs": runs}, output)


if __name__ == "__main__":
    typer.run(main)
