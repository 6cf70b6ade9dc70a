"""How long the simulator itself takes: `python benchmarks/simulator_speed.py FILE`. Each run has a new process."""

import json
import resource
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import sparsemesh
from sparsemesh.core.atomic import write_file
from sparsemesh.tools.bench.report import FORMAT_VERSION
from sparsemesh.tools.machine import describe
from sparsemesh.tools.output import to_json


def small() -> None:
    """Every result is checked."""
    ranks = dist.get_world_size()
    for step in range(100):
        tensor = torch.full((1024,), float(dist.get_rank() + step))
        dist.all_reduce(tensor)
        assert (tensor == ranks * (ranks - 1) / 2 + ranks * step).all()


def large() -> None:
    """On shapes alone."""
    tensor = torch.zeros(2**28, device="cuda")
    for _ in range(10):
        dist.all_reduce(tensor)


CASES = {
    "64 ranks with values, 100 all-reduces of 4 KiB": (small, "h100-8x8", True),
    "1,024 ranks on shapes alone, 10 all-reduces of 1 GiB": (large, "h100-128x8", False),
}


def timed(name: str) -> dict[str, object]:
    """From the start of Python to its end."""
    began = time.perf_counter()
    run = subprocess.run([sys.executable, __file__, "--case", name], stdout=subprocess.PIPE, check=True)
    return {"seconds": time.perf_counter() - began, **json.loads(run.stdout)}


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        program, topology, values = CASES[sys.argv[2]]
        predicted = sparsemesh.simulate(program, topology, values=values).seconds
        print(
            json.dumps(
                {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, "predicted": predicted}
            )
        )
    else:
        result = {"format": FORMAT_VERSION, "benchmark": "speed", "machine": describe(torch.device("cpu"))}
        write_file(sys.argv[1], to_json(result | {"cases": {name: timed(name) for name in CASES}}) + "\n")
