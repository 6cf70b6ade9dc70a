"""The `sparsemesh` command."""

import sys
from io import TextIOWrapper

import typer

from sparsemesh.cli import check, info, run, simulate, trial, tune
from sparsemesh.tools.op import registered

app = typer.Typer(
    help="GPU kernels for sparse, long-context language models. Start with: sparsemesh trial",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
bench = typer.Typer(
    help="Time our kernels beside their peers, or collectives. Example: sparsemesh bench moe", no_args_is_help=True
)
for tools in registered():
    for name, benchmark in tools.benchmarks.items():
        bench.command(name)(benchmark)
app.command()(trial.trial)
app.command(context_settings=run.SETTINGS)(run.run)
app.add_typer(bench, name="bench")
app.command(help=tune.HELP)(tune.tune)
app.add_typer(check.app, name="check")
app.add_typer(simulate.app, name="simulate")
app.command()(info.info)


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, TextIOWrapper):  # A locale may lack a letter of a user's text, or our µ.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="sparsemesh")
