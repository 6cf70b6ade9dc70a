"""`sparsemesh check select`."""

from typing import Annotated

import torch
import typer

from sparsemesh.bench.select_timing import MOST_OVER_ONE_BLOCK, Duel, duel
from sparsemesh.card import card_of
from sparsemesh.checks.gate import Note, run_gate
from sparsemesh.checks.select import DECODE, plan_select
from sparsemesh.checks.worker import Worker, WorkError
from sparsemesh.cli.check import DeviceOption, conclude, gate_device, print_gate
from sparsemesh.cli.output import JsonOption, TimeoutOption, fail, print_table, progress, user_errors
from sparsemesh.selection.menu import SELECT


def _duels(device: torch.device, rounds: int, seconds: float, note: Note) -> list[Duel]:
    """None in the interpreter, whose times mean nothing."""
    found = []
    with Worker(seconds, device, interpret=False) as worker:
        for done, probe in enumerate(DECODE if device.type == "cuda" else ()):
            note("timing", done, len(DECODE))
            try:
                found.append(worker.call(duel, probe, rounds, device))
            except WorkError as error:
                fail(f"the check failed: timing {probe} {error}")
    return [each for each in found if each]


def _print_duels(duels: list[Duel]) -> None:
    rows = [
        [
            each.problem,
            each.config or "your own",
            f"{each.microseconds:.1f}",
            f"{each.one_block_microseconds:.1f}",
            "FAILED" if each.lost else "ok" if each.tuned else "for information: no table from this card",
        ]
        for each in duels
    ]
    print_table([["problem", "config", "microseconds", "one block", ""], *rows], justify_right=False)


def select(
    device: DeviceOption = None,
    rounds: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Timed turns of each path.")] = 30,
    timeout: TimeoutOption = 300,
    json: JsonOption = False,
) -> None:
    """Hold every config of the selector to the reference, byte for byte, and time the one that this card takes.

    A planted fault comes first. Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check select
    """
    with user_errors():
        SELECT.from_environment()
        chosen = gate_device(device)
        plan = plan_select(card_of(chosen))
        with progress() as note:
            report = run_gate(plan, chosen, timeout, note)
            duels = _duels(chosen, rounds, timeout, note) if report.passed else []
    if not json:
        print_gate(plan, report, chosen)
        if duels:
            _print_duels(duels)
    slow = [
        f"{each.config!r} on {each.problem} takes over {MOST_OVER_ONE_BLOCK} times as long as one block; "
        "run `sparsemesh tune --select 512 --again`"
        for each in duels
        if each.lost
    ]
    conclude(plan, report, chosen, json, slow, timing=[each._asdict() for each in duels])
