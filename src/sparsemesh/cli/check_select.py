"""`sparsemesh check select`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import torch
import typer

from sparsemesh.cli.check_configs import CONFIG_SECONDS, DeviceOption, gate_device, judge_configs, run_configs
from sparsemesh.cli.check_verdict import Verdict, conclude
from sparsemesh.cli.interruption import INTERRUPTED
from sparsemesh.cli.output import JsonOption, TimeoutOption, print_table, progress
from sparsemesh.core.devices import gpu_of
from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.check.worker import Worker, WorkError
from sparsemesh.tools.selection.check import DECODE, plan_select
from sparsemesh.tools.selection.timing import MOST_OVER_ONE_BLOCK, Duel, duel

_ROUNDS = 30


def _duels(device: torch.device, rounds: int, seconds: float) -> tuple[list[Duel], list[str]]:
    """Those that ended, and why the next did not. None runs in the interpreter, whose times mean nothing."""
    duels: list[Duel] = []
    with Worker(seconds, device, interpret=False) as worker, progress() as note:
        for done, probe in enumerate(DECODE if device.type == "cuda" else ()):
            note("timing", done, len(DECODE))
            try:
                duels += filter(None, [worker.call(duel, probe, rounds, device)])
            except WorkError as error:
                return duels, [f"timing {probe} {error}"]
            except KeyboardInterrupt:
                return duels, [INTERRUPTED]
    return duels, []


def _print_duels(duels: list[Duel]) -> None:
    rows = [
        [
            each.problem,
            each.config or "your own",
            f"{each.microseconds:.1f}",
            f"{each.one_block_microseconds:.1f}",
            "FAILED" if each.lost else "ok" if each.tuned else "for information: no table from this GPU",
        ]
        for each in duels
    ]
    if rows:
        print_table([["problem", "config", "microseconds", "one block", ""], *rows], justify_right=False)


@contextmanager
def gate(device: int | None = None, rounds: int = _ROUNDS, timeout: float = CONFIG_SECONDS) -> Iterator[Verdict]:
    """The selector's configs on one device, and then their times."""
    SELECT.from_environment()
    chosen = gate_device(device)
    verdict = judge_configs(run_configs(plan_select(gpu_of(chosen)), chosen, timeout), chosen)
    duels, errors = ([], []) if verdict.failures else _duels(chosen, rounds, timeout)
    slow = [
        f"{each.config!r} on {each.problem} takes over {MOST_OVER_ONE_BLOCK} times as long as one block; "
        "run `sparsemesh tune --select 512 --again`"
        for each in duels
        if each.lost
    ]
    yield verdict._replace(
        failures=[*verdict.failures, *errors, *slow],
        details=verdict.details | {"timing": [each._asdict() for each in duels]},
        tables=[*verdict.tables, partial(_print_duels, duels)],
    )


def select(
    device: DeviceOption = None,
    rounds: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Timed turns of each path.")] = _ROUNDS,
    timeout: TimeoutOption = CONFIG_SECONDS,
    json: JsonOption = False,
) -> None:
    """Hold every config of the selector to the reference, byte for byte, and time the one that this GPU takes.

    A planted fault comes first. Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check select
    """
    conclude(gate(device, rounds, timeout), json)
