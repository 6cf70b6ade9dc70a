"""`sparsemesh check sparse`."""

from typing import Annotated

import typer

from sparsemesh.card import card_of
from sparsemesh.checks.gate import run_gate
from sparsemesh.checks.sparse import plan_sparse
from sparsemesh.cli.check import ConfigOption, DeviceOption, conclude, gate_device, print_gate
from sparsemesh.cli.output import JsonOption, TimeoutOption, progress, user_errors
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
    with user_errors():
        chosen = gate_device(device)
        plan = plan_sparse(card_of(chosen), op or (), config or ())
        with progress() as note:
            report = run_gate(plan, chosen, timeout, note)
    if not json:
        print_gate(plan, report, chosen)
    conclude(plan, report, chosen, json)
