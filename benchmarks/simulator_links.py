"""The built-in topologies against published times: `python benchmarks/simulator_links.py TIMES.csv FILE`.

It fits each anew without the runs on four ranks, and fails unless that gives the figures that are shipped.
"""

import sys
from pathlib import Path

import torch

from sparsemesh.core.atomic import write_file
from sparsemesh.sim.fit.cluster import choose_hardware, error_table, fit_cluster
from sparsemesh.sim.fit.samples import read_samples
from sparsemesh.sim.mesh.files import load_topology, resized, to_yaml
from sparsemesh.tools.bench.report import FORMAT_VERSION
from sparsemesh.tools.machine import describe
from sparsemesh.tools.output import to_json

HELD_OUT = 4


def main(times: Path, output: Path) -> None:
    """Write the errors to `output`."""
    errors, published = {}, read_samples(times)
    for name in ("h100-8", "a100-8", "b200-8"):
        shipped, samples = load_topology(name), choose_hardware(published, name.split("-")[0])
        fitted = fit_cluster([sample for sample in samples if sample.ranks != HELD_OUT], name)
        fitted = resized(fitted, name, {1: 1}).model_copy(update={"note": shipped.note})
        if to_yaml(fitted) != to_yaml(shipped):
            sys.exit(f"{name}.yaml is not what the fit gives:\n{to_yaml(fitted)}")
        errors[name] = [row._asdict() for row in error_table(shipped, samples, [HELD_OUT])]
    result = {
        "format": FORMAT_VERSION,
        "benchmark": "links",
        "machine": describe(torch.device("cpu")),
        "errors": errors,
    }
    write_file(output, to_json(result) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
