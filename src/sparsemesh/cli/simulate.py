"""`sparsemesh simulate`. The simulator is imported inside each command, so that the other commands start quickly."""

import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sparsemesh.cli import simulate_fit
from sparsemesh.cli.simulate_plan import TOPOLOGY_HELP, plan
from sparsemesh.tools.output import (
    JsonOption,
    check_picture,
    check_writable,
    fail,
    print_json,
    print_table,
    progress_bar,
    to_json,
    user_errors,
    writing,
)


class _RunsByDefault(TyperGroup):
    """`simulate SCRIPT` is short for `simulate run SCRIPT`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else 0
        is_bare = args and args[0] not in (*self.commands, "--help")
        return super().parse_args(ctx, ["run", *args] if is_bare else args)


app = typer.Typer(
    cls=_RunsByDefault,
    help="Run a distributed program on a machine that you do not have, with real values and predicted time.\n\n"
    "Example: sparsemesh simulate train.py --topology h100-2x8",
    no_args_is_help=True,
)


def _routing(typed: str) -> str | list[float]:
    try:
        return [float(weight) for weight in typed.split(",")]
    except ValueError:
        return typed


@app.command(context_settings={"ignore_unknown_options": True})
def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file, as torchrun takes it.")],
    topology: Annotated[str, typer.Option(metavar="NAME|FILE", help=TOPOLOGY_HELP)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="The script's own.")] = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Default: one on each device.")] = None,
    shapes_only: Annotated[bool, typer.Option("--shapes-only", help="Compute no values, for large models.")] = False,
    routing: Annotated[
        str | None,
        typer.Option(metavar="even|skewed|W,W,...", help="What --shapes-only assumes of routers. Default: even."),
    ] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline for ui.perfetto.dev.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the links' loads and the timelines.")] = None,
    json: JsonOption = False,
) -> None:
    """Run a torchrun-style script as it is, on every rank. The word `run` may be left out.

    Example: sparsemesh simulate train.py --topology h100-2x8 --trace step.json -- --steps 2
    """
    from sparsemesh import sim
    from sparsemesh.sim.ranks.script import Script
    from sparsemesh.sim.report.summary import summarize, summary_tables

    if str(script).isalpha() and not os.path.exists(script):
        fail(f"{script} is neither a script nor one of simulate's commands: run, plan, fit and show", status=2)
    arguments = arguments or []
    for word in [str(script), *arguments][: 1 + len(arguments) - context.meta["after_dashes"]]:
        if word.startswith("-"):
            fail(f"{word} is no option of simulate; see --help, or put the script's own options after --", status=2)
    if routing is not None and not shapes_only:
        fail("--routing needs --shapes-only; with values, the routers choose for themselves", status=2)
    taken = {script.resolve(), Path(topology).resolve()}
    for option, path in (("--trace", trace), ("--plot", plot)):
        if path is not None:
            check_writable(path, option, taken)
    if plot is not None:
        check_picture(plot, "--plot")
    trace, plot = (path and path.absolute() for path in (trace, plot))  # The script may change the folder.
    try:
        with user_errors(), progress_bar("simulating"), redirect_stdout(sys.stderr) if json else nullcontext():
            program, assumed = Script(script, arguments), _routing(routing or "even")
            result = sim.simulate(program, topology, ranks=ranks, values=not shapes_only, routing=assumed)
    except sim.SimulationError as error:
        fail(str(error))
    summary = summarize(result)
    if json:
        print_json(summary)
    else:
        for table in summary_tables(summary):
            print_table(table, justify_right=False)
        for note in summary["notes"]:
            typer.echo(f"Note: {note}")
    if trace is not None:
        with writing(trace):
            sim.write_trace(result, trace)
    if plot is not None:
        with writing(plot):
            sim.plot(result, plot)


app.command()(plan)
app.command()(simulate_fit.fit)


@app.command()
def show(
    topology: Annotated[str, typer.Argument(metavar="NAME|FILE", help=TOPOLOGY_HELP)], json: JsonOption = False
) -> None:
    """Check a topology, and print it as a file to start your own from.

    Example: sparsemesh simulate show h100-2x8 > ours.yaml
    """
    from sparsemesh.sim.mesh.files import load_topology, to_document, to_yaml

    with user_errors():
        machine = load_topology(topology)
    typer.echo(to_json(to_document(machine)) if json else to_yaml(machine).rstrip())
