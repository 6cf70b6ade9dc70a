"""`sparsemesh check ring` and `sparsemesh bench ring`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from sparsemesh.tools.bench.command import EagerOption, OutputOption, names_option, new_result, run_all, runnable
from sparsemesh.tools.check.gate import Report
from sparsemesh.tools.check.group import AnyBackendOption, GroupOption, judge_group, plan_group, run_group
from sparsemesh.tools.check.verdict import Verdict
from sparsemesh.tools.op import OpTools
from sparsemesh.tools.output import JsonOption
from sparsemesh.tools.ranks import RankTimeoutOption
from sparsemesh.tools.ring.bench import TINY, WORKLOADS
from sparsemesh.tools.ring.check import check_on_ranks, count_steps
from sparsemesh.tools.ring.report import ring_tables


@contextmanager
def check_ring(
    backend: AnyBackendOption = None,
    ranks: GroupOption = None,
    timeout: RankTimeoutOption = 120,
) -> Iterator[Verdict]:
    """Hold ring attention to one device's answer, on ranks that this starts, or on those of torchrun.

    Planted faults come first. Then come windows, packed documents, odd lengths, the split by head, and decoding.

    Example: sparsemesh check ring --ranks 4
    """
    job = plan_group(backend, ranks, timeout, most_simulated=32)
    left_out = [] if job.gpus else ["cuDNN, flash and our own kernel: on the CPU the blocks run in plain PyTorch"]
    with run_group(job, check_on_ranks, count_steps(job.size)) as outcome:
        yield judge_group(job, outcome, Report([], [], left_out))


def bench_ring(
    workload: Annotated[list[str] | None, names_option(WORKLOADS, f"For a CPU: {', '.join(TINY)}.")] = None,
    eager: EagerOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time each rank's part of ring attention on one GPU, after checking it, and measure a long ring's error.

    Example: sparsemesh bench ring --workload causal --workload packed-4k
    """
    names, device = runnable(workload, WORKLOADS, TINY)
    result = new_result("ring", device, output) | {"graphs": device.type == "cuda" and not eager}
    run_all(names, lambda name, note: (WORKLOADS | TINY)[name](device, not eager), result, ring_tables, output, json)


TOOLS = OpTools(checks={"ring": check_ring}, group_gates={"ring": check_ring}, benchmarks={"ring": bench_ring})
