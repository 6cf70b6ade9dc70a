"""The one list of ops, through which the commands and the simulator find what each op gives them.

An op's tools lie in one folder, which may have either of two modules:

- `commands` has `TOOLS`, a `tools.op.OpTools`, for `check`, `bench`, `tune` and `info`.
- `costs` has `CHARGES`, a `sim.compute.roofline.Charges`, for the simulator.

Each is imported only when it is asked for, so the simulator loads no command, and a command loads no simulator.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

FOLDERS = [
    "sparsemesh.tools.moe",
    "sparsemesh.tools.selection",
    "sparsemesh.tools.sparse",
    "sparsemesh.tools.ring",
    "sparsemesh.tools.moe.parallel",
    "sparsemesh.tools.collectives",
]
"""In the order in which the commands list them."""


def collect(module: str, name: str) -> list[Any]:
    """The attribute `name` of `module`, from each folder that has such a module."""
    paths = (f"{folder}.{module}" for folder in FOLDERS)
    return [getattr(import_module(path), name) for path in paths if find_spec(path)]
