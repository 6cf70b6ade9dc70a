"""`sparsemesh simulate fit`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sparsemesh.core.atomic import write_file
from sparsemesh.tools.output import (
    JsonOption,
    check_writable,
    fail,
    print_json,
    print_table,
    progress_bar,
    user_errors,
    warn,
    writing,
)

_POOR = 0.25


def fit(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Output of nccl-tests or of `sparsemesh bench collectives`, or CSV."),
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The topology to write.")] = Path("cluster.yaml"),
    like: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="Gives the device and the wiring. Default: by the hardware's name."),
    ] = None,
    hardware: Annotated[str | None, typer.Option(metavar="TEXT", help="Take rows whose hardware has this.")] = None,
    op: Annotated[str | None, typer.Option(metavar="NAME", help="The collective of a log that names none.")] = None,
    hold_out: Annotated[
        list[int] | None, typer.Option(metavar="RANKS", help="Do not fit runs on this many ranks; test on them.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    json: JsonOption = False,
) -> None:
    """Make a topology for your cluster, from the measured times of its collectives.

    Example: sparsemesh simulate fit all_reduce.log all_gather.log --output ours.yaml
    """
    from sparsemesh.sim.fit.cluster import choose_hardware, error_table, fit_cluster
    from sparsemesh.sim.fit.samples import read_samples
    from sparsemesh.sim.mesh.files import load_topology, to_document, to_yaml

    check_writable(output, "--output", {file.resolve() for file in files})
    held_out = hold_out or []
    with user_errors(), progress_bar("fitting"):
        samples = choose_hardware([sample for file in files for sample in read_samples(file, op, warn)], hardware)
        counts = sorted({sample.ranks for sample in samples})
        if not set(held_out) < set(counts):
            raise ValueError(f"--hold-out must leave some of the runs, which have {', '.join(map(str, counts))} ranks")
        if os.path.exists(output) and not overwrite:
            fail(f"--output: {output} exists; give another name, or --overwrite", status=2)
        fitted = [sample for sample in samples if sample.ranks not in held_out]
        topology = fit_cluster(fitted, output.stem, None if like is None else load_topology(like))
        errors = error_table(topology, samples, held_out)
    with writing(output):
        write_file(output, to_yaml(topology))
    if json:
        result = {"output": str(output), "topology": to_document(topology)}
        print_json(result | {"errors": [row._asdict() for row in errors]})
    else:
        rows = [
            [
                each.rows,
                "from 1 MiB" if each.is_large else "below",
                str(each.samples),
                f"{each.median:.1%}",
                f"{each.ninetieth:.1%}",
            ]
            for each in errors
        ]
        print_table([["rows", "sizes", "count", "median error", "90th percentile"], *rows])
        typer.echo(f"{topology.note}\nWrote {output}, with {topology.devices} devices.")
    if any(each.median > _POOR for each in errors):
        warn("these times do not suit the model, so its predictions will be rough")
