"""`bench moe --lora`."""

from collections.abc import Callable
from pathlib import Path

from sparsemesh.tools.bench.command import bench_device, chosen, new_result, run_all
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.machine import version_of
from sparsemesh.tools.moe.lora.bench import OWN, run_workload
from sparsemesh.tools.moe.lora.peers import PEERS
from sparsemesh.tools.moe.lora.report import lora_tables
from sparsemesh.tools.moe.workloads import LORA_SET, LORA_WORKLOADS


def bench_lora(
    ranks: list[int], workload: list[str] | None, peer: list[str] | None, narrow: bool, eager: bool,
    output: Path | None, json: bool,
) -> None:  # fmt: skip
    """Each workload at each rank."""
    names, peers = chosen(workload or list(LORA_SET), LORA_WORKLOADS, "--workload"), chosen(peer, PEERS, "--peer")
    device = bench_device(bool(workload and eager), "--eager and a --workload")
    result = new_result("lora", device, output)
    result |= {"peers": {name: version_of(PEERS[name].package) for name in peers}, "narrow_peers": narrow}
    jobs = {f"{name}, rank {rank}": (LORA_WORKLOADS[name], rank) for rank in ranks for name in names}

    def run(name: str, note: Callable[[str], None]) -> Record:
        return run_workload(*jobs[name], device, peers=peers, narrow=narrow, graphs=not eager, note=note)

    run_all(list(jobs), run, result, lora_tables, output, json, OWN)
