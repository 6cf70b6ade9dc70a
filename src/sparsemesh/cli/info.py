"""`sparsemesh info`."""

import torch
import typer

from sparsemesh.bench.peers import PEERS
from sparsemesh.cli.output import JsonOption, print_table, to_json
from sparsemesh.machine import default_device, describe, version_of
from sparsemesh.moe.paths import path_for


def info(json: JsonOption = False) -> None:
    """Say which code paths this machine will take.

    Example: sparsemesh info --json
    """
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] + [torch.device("cpu")]
    dtypes = ("bfloat16", "float16", "float32", "float64")
    machine = describe(default_device())
    optional = {
        name: version_of(name) for name in ("matplotlib", *(p.package for p in PEERS.values())) if name != "torch"
    }
    paths = {str(device): {name: str(path_for(device, getattr(torch, name))) for name in dtypes} for device in devices}
    if json:
        typer.echo(to_json({"machine": machine, "optional": optional, "fused_moe": paths}))
        return
    found = {name: value or "absent" for name, value in (machine | optional).items() if value or name != "commit"}
    print_table([["this machine", ""], *map(list, found.items())], justify_right=False)
    rows = [[device, dtype, path] for device, by_dtype in paths.items() for dtype, path in by_dtype.items()]
    print_table([["device", "dtype", "fused_moe runs on"], *rows], justify_right=False)
