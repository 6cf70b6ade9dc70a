"""Fill the compilers' caches for `sparsemesh bench moe --narrow-peers`. `regenerate.py` runs many of these at once.

So SonicMoE gets one tile config at a time: among several it would choose on a busy GPU, and keep that choice on disk.
"""

from contextlib import suppress
from typing import Annotated

import torch
import typer

from sparsemesh import fused_moe
from sparsemesh.tools.machine import default_device, version_of
from sparsemesh.tools.moe import peers
from sparsemesh.tools.moe.bench import step
from sparsemesh.tools.moe.workloads import WORKLOADS


def main(workloads: list[str], peer: Annotated[list[str] | None, typer.Option()] = None, sonic_tile: int = 0) -> None:
    """Run our layer once on each workload, and then each of those peers that is installed."""
    peers.SONIC_TILES[:] = [peers.SONIC_TILES[sonic_tile]]
    installed = [peers.PEERS[name] for name in peer or () if version_of(peers.PEERS[name].package)]
    for workload in (WORKLOADS[name] for name in workloads):
        case, phase = workload.case(default_device()), "forward_backward" if workload.backward else "forward"
        for load in (lambda narrow: fused_moe, *(each.load for each in installed)):
            with suppress(torch.OutOfMemoryError):  # The others had the memory. The benchmark will compile the rest.
                step(case, load(True), phase, workload.backward)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    typer.run(main)
