"""Time `bench moe`'s rows beside an earlier commit's layer: `python benchmarks/against_commit.py COMMIT FILE`.

The earlier package is imported under another name, so that both take turns in one process.
"""

import io
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import typer

from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.tools.bench.report import OURS, PHASES, Record
from sparsemesh.tools.bench.timing import captured, measure
from sparsemesh.tools.moe.bench import OUR_BOUND, error_meter, judged, step
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.workloads import WORKLOADS, Workload

EARLIER = "sparsemesh_earlier"
GPU = torch.device("cuda", 0)


def unpack(commit: str, folder: Path) -> None:
    """Put the commit's package in `folder`, under the name `EARLIER`."""
    command = ["git", "archive", "--format=zip", f"{commit}:src/{OURS}"]
    zipfile.ZipFile(io.BytesIO(subprocess.check_output(command, cwd=Path(__file__).parents[1]))).extractall(
        folder / EARLIER
    )
    for path in folder.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(OURS.encode(), EARLIER.encode()))


def _on_triton(package: str, workload: Workload) -> Implementation:
    """The chosen configs' Triton tiles, which run wherever the Hopper kernels cannot."""
    top, menu = import_module(package), import_module(f"{package}.moe.menu")
    shape = menu.MoEShape(*workload.layer.shape(workload.tokens))
    gpu = import_module(f"{package}.core.devices").gpu_of(GPU)
    configs = (replace(op.choose(shape, gpu).config, hopper=None) for op in (menu.FORWARD, menu.BACKWARD))
    return partial(top.fused_moe, config=top.MoEConfig(*configs))


def _compare(workload: Workload) -> Record:
    layers = {"now": import_module(OURS).fused_moe, "earlier": import_module(EARLIER).fused_moe}
    layers |= {"now, Triton": _on_triton(OURS, workload), "earlier, Triton": _on_triton(EARLIER, workload)}
    case, phases = workload.case(GPU), PHASES if workload.backward else PHASES[:1]
    meter = error_meter(case, partial(step, phase=phases[-1], learning=workload.backward))
    records = {name: judged(meter(case, layer), OUR_BOUND) for name, layer in layers.items()}
    if wrong := [name for name, record in records.items() if record["status"] != "ok"]:
        sys.exit(f"{wrong[0]} is wrong on {workload}")
    for phase in phases:
        works = {name: partial(step, case, layer, phase, workload.backward) for name, layer in layers.items()}
        for pair in ([*works][:2], [*works][2:]):  # So that each inherits the clocks of the other, as often.
            for name, timing in measure({name: captured(works[name]) for name in pair}, GPU, longer=4).items():
                records[name][phase] = timing
    return {"shape": asdict(workload), "implementations": records}


def main(commit: str, output: Path) -> None:
    """Write the result to `output`."""
    result = new_result("against-commit", GPU, output) | {"earlier": commit, "workloads": {}}
    with tempfile.TemporaryDirectory() as folder:
        unpack(commit, Path(folder))
        sys.path.append(folder)
        for name, workload in WORKLOADS.items():
            result["workloads"][name] = _compare(workload)
            save(result, output)


if __name__ == "__main__":
    typer.run(main)
