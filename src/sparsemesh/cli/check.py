"""`sparsemesh check`: every gate in turn, and one table."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from functools import partial
from inspect import signature
from typing import Annotated, Any, NamedTuple, NoReturn

import typer

from sparsemesh.cli.options import add_options
from sparsemesh.core.launch.job import is_under_torchrun
from sparsemesh.tools.check.configs import CONFIG_SECONDS, DeviceOption, check_device
from sparsemesh.tools.check.group import GroupOption, plan_group
from sparsemesh.tools.check.interruption import INTERRUPTED, interruptible
from sparsemesh.tools.check.verdict import CannotRunError, Gate, conclude
from sparsemesh.tools.op import registered
from sparsemesh.tools.output import JsonOption, fail, print_json, print_table, user_errors
from sparsemesh.tools.ranks import BackendOption

app = typer.Typer()
_MOST_FAILURES = 3


class Result(StrEnum):
    """Of one gate."""

    passed = "passed"
    failed = "failed"
    skipped = "skipped"


class Row(NamedTuple):
    """What became of one gate."""

    gate: str
    """The arguments of `sparsemesh check` that run it alone."""
    result: Result
    reasons: Sequence[str]
    not_checked: Sequence[str] = ()
    seconds: float = 0
    report: dict[str, Any] | None = None
    """What it prints alone with `--json`."""


def _needs_one_process() -> NoReturn:
    raise CannotRunError("it checks one device, not a group; run it without torchrun")


def gates(device: int | None, backend: str | None, ranks: int | None, timeout: float) -> dict[str, Callable[[], Gate]]:
    """Those on one device, and then those on a group."""
    alone: dict[str, Callable[[], Gate]] = {}
    on_group: dict[str, Callable[[], Gate]] = {}
    for tools in registered():
        for name, gate in tools.device_gates.items():
            alone[name] = _needs_one_process if is_under_torchrun() else partial(gate, device=device, timeout=timeout)
        for name, gate in tools.group_gates.items():
            on_group[name] = partial(gate, backend=backend, ranks=ranks, timeout=timeout)
    return alone | on_group


def _run(name: str, gate: Callable[[], Gate], held: ExitStack) -> Row:
    """Kernels and ranks run in children under time limits, so their crashes and hangs come back as failures."""
    try:
        held.close()
        verdict = held.enter_context(gate())
    except CannotRunError as error:
        return Row(name, Result.skipped, [str(error)])
    except Exception as error:
        return Row(name, Result.failed, [f"it raised {type(error).__name__}: {error}"])
    if INTERRUPTED in verdict.failures:
        raise KeyboardInterrupt
    result = Result.failed if verdict.failures else Result.passed
    reasons = verdict.failures or [f"on {verdict.where}: {verdict.summary}"]
    return Row(name, result, reasons, verdict.not_checked, report=verdict.as_json())


@contextmanager
def _running_all(planned: dict[str, Callable[[], Gate]], leads: bool) -> Iterator[list[Row]]:
    """The last gate stays open during the block, so that under torchrun no process exits before the table is out."""
    rows: list[Row] = []
    with interruptible() as finish, ExitStack() as held:
        with suppress(KeyboardInterrupt):
            for name, gate in planned.items():
                if leads:
                    typer.echo(f"Gate {len(rows) + 1} of {len(planned)}: {name}", err=True)
                began = time.monotonic()
                rows.append(_run(name, gate, held)._replace(seconds=round(time.monotonic() - began, 1)))
        finish()
        yield rows + [Row(name, Result.skipped, [INTERRUPTED]) for name in list(planned)[len(rows) :]]


def _lines(row: Row) -> Iterator[list[str]]:
    reasons = [*row.reasons[:_MOST_FAILURES]]
    if more := len(row.reasons) - len(reasons):
        reasons.append(f"and {more} more")
    result = row.result if row.result == Result.passed else row.result.upper()
    yield [row.gate, result, "" if row.result == Result.skipped else f"{row.seconds:.0f}", "\n".join(reasons)]
    for what in row.not_checked:
        yield ["", "skipped", "", what]


def _print(rows: list[Row]) -> None:
    lines = [line for row in rows for line in _lines(row)]
    print_table([["gate", "result", "seconds", "what, and why"], *lines], justify_right=False)
    counts = Counter(row.result for row in rows)
    tally = ", ".join(f"{counts[result]} {result}" for result in Result)
    typer.echo(f"Gates: {tally}. Parts skipped in those that ran: {sum(len(row.not_checked) for row in rows)}.")


def _objection(rows: list[Row]) -> str | None:
    if failed := [row.gate for row in rows if row.result == Result.failed]:
        return "not every gate passed; for the details, run " + ", ".join(f"`sparsemesh check {n}`" for n in failed)
    if INTERRUPTED in rows[-1].reasons:
        return INTERRUPTED
    return None if any(row.result == Result.passed for row in rows) else "no gate could run here"


@app.callback(invoke_without_command=True)
def check(
    context: typer.Context,
    device: DeviceOption = None,
    backend: BackendOption = None,
    ranks: GroupOption = None,
    timeout: Annotated[
        float, typer.Option(min=1, max=86400, metavar="SECONDS", help="Fail a step that takes this long.")
    ] = CONFIG_SECONDS,
    json: JsonOption = False,
) -> None:
    """Run every gate that this machine can, and say what passed, failed or was skipped. Or name one gate.

    Example: sparsemesh check
    """
    if name := context.invoked_subcommand:
        if (device, backend, ranks, timeout, json) != (None, None, None, CONFIG_SECONDS, False):
            fail(f"a gate's options go after its name, as in `sparsemesh check {name} --json`", status=2)
        return
    with user_errors():  # A mistake should not wait for the gate that meets it.
        check_device(device)
        leads = plan_group(backend, ranks, timeout).leads
    with _running_all(gates(device, backend, ranks, timeout), leads) as rows:
        objection = _objection(rows)
        if leads and json:
            print_json({"passed": not objection, "gates": [row._asdict() for row in rows]})
        elif leads:
            _print(rows)
        if objection:
            fail(objection)


def _add_command(name: str, gate: Callable[..., Gate]) -> None:
    def command(json: JsonOption = False, **options: Any) -> None:
        conclude(gate(**options), json)

    add_options(command, signature(gate).parameters.values())
    app.command(name, help=gate.__doc__)(command)


for tools in registered():
    for name, gate in tools.checks.items():
        _add_command(name, gate)
