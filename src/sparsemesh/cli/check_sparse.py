"""`sparsemesh check sparse`."""

from typing import Annotated

import typer

from sparsemesh.checks.sparse import plan_sparse
from sparsemesh.cli.check import ConfigOption, DeviceOption, check_configs
from sparsemesh.cli.output import JsonOption, TimeoutOption
from sparsemesh.sparse.menu import OPS

_NAMES = ", ".join(op.name for op in OPS)


def sparse(
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Repeatable. Default: {_NAMES}.")] = None,
    config: ConfigOption = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = 300,
    json: JsonOption = False,
) -> None:
    """Hold every config of pooling, scoring and sparse attention to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check sparse --op sparse_forward
    """
    check_configs(lambda card: plan_sparse(card, op or (), config or ()), device, timeout, json)
