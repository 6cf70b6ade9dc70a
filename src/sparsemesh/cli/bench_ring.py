"""`sparsemesh bench ring`."""

from typing import Annotated

from sparsemesh.cli.bench import EagerOption, OutputOption, names_option, new_result, run_all, runnable
from sparsemesh.cli.output import JsonOption
from sparsemesh.tools.ring.bench import TINY, WORKLOADS
from sparsemesh.tools.ring.report import ring_tables


def ring(
    workload: Annotated[list[str] | None, names_option(WORKLOADS, f"For a CPU: {', '.join(TINY)}.")] = None,
    eager: EagerOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time each rank's share of ring attention on one GPU, after checking it, and measure a long ring's error.

    Example: sparsemesh bench ring --workload causal --workload packed-4k
    """
    names, device = runnable(workload, WORKLOADS, TINY)
    result = new_result("ring", device, output) | {"graphs": device.type == "cuda" and not eager}
    run_all(names, lambda name, note: (WORKLOADS | TINY)[name](device, not eager), result, ring_tables, output, json)
