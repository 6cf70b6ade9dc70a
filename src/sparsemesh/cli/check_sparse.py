"""`sparsemesh check sparse`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from sparsemesh.cli.check_configs import (
    CONFIG_SECONDS,
    ConfigOption,
    DeviceOption,
    gate_device,
    judge_configs,
    run_configs,
)
from sparsemesh.cli.check_verdict import Verdict, conclude
from sparsemesh.cli.output import JsonOption, TimeoutOption
from sparsemesh.core.devices import gpu_of
from sparsemesh.sparse.menu import OPS
from sparsemesh.tools.sparse.check import plan_sparse

_NAMES = ", ".join(op.name for op in OPS)


@contextmanager
def gate(
    ops: Sequence[str] = (), configs: Sequence[str] = (), device: int | None = None, timeout: float = CONFIG_SECONDS
) -> Iterator[Verdict]:
    """The configs of pooling, scoring and attending, on one device."""
    chosen = gate_device(device)
    yield judge_configs(run_configs(plan_sparse(gpu_of(chosen), ops, configs), chosen, timeout), chosen)


def sparse(
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Repeatable. Default: {_NAMES}.")] = None,
    config: ConfigOption = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = CONFIG_SECONDS,
    json: JsonOption = False,
) -> None:
    """Hold every config of pooling, scoring and sparse attention to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check sparse --op sparse_forward
    """
    conclude(gate(op or (), config or (), device, timeout), json)
