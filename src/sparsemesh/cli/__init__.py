"""The `sparsemesh` command."""

import sys
from io import TextIOWrapper

import typer

from sparsemesh.cli import (
    bench,
    bench_collectives,
    bench_experts,
    bench_ring,
    bench_select,
    bench_sparse,
    check,
    info,
    simulate,
    trial,
    tune,
)

app = typer.Typer(
    help="GPU kernels for sparse, long-context language models. Start with: sparsemesh trial",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
bench.app.command()(bench_select.select)
bench.app.command()(bench_sparse.sparse)
bench.app.command()(bench_ring.ring)
bench.app.command()(bench_experts.experts)
bench.app.command()(bench_collectives.collectives)
app.command()(trial.trial)
app.add_typer(bench.app, name="bench")
app.command()(tune.tune)
app.add_typer(check.app, name="check")
app.add_typer(simulate.app, name="simulate")
app.command()(info.info)


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, TextIOWrapper):  # A locale may lack a letter of a user's text, or our µ.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="sparsemesh")
