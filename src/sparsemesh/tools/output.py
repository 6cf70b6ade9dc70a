"""How every command speaks: results on standard output, progress and errors on standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from sparsemesh.core.atomic import is_stream
from sparsemesh.core.extras import require

FORMAT_VERSION = 1
"""Of what `--json` prints. A benchmark's result has its own."""

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TimeoutOption = Annotated[
    float,
    typer.Option(min=1, max=86400, metavar="SECONDS", help="Give up on a config that takes this long over one step."),
]


def _console(stderr: bool = False) -> Console:
    """Markup is off, so that brackets in a user's path stay text. Off a terminal, nothing is wrapped."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def fail(message: str, status: int = 1) -> NoReturn:
    """End with a message. Status 2 is for a user's mistake, and 1 for a result that is not right."""
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(status)


def warn(message: str) -> None:
    """Say what the user should know, and go on."""
    typer.echo(f"Warning: {message}", err=True)


@contextmanager
def user_errors() -> Iterator[None]:
    """Report a bad argument or a missing extra without a traceback."""
    try:
        yield
    except (ValueError, ImportError) as error:
        fail(str(error), status=2)


def check_writable(path: Path, option: str, taken: set[Path] | None = None) -> None:
    """Refuse an output path before the long work, not after it. `taken` has the command's other files, and gains it."""
    if taken is not None:
        if path.resolve() in taken:
            fail(f"{option}: {path} is another of this command's files; give a new name", status=2)
        taken.add(path.resolve())
    folder = os.path.dirname(os.path.realpath(path))  # The new file is drafted there.
    has_place = is_stream(path) or (os.path.isdir(folder) and os.access(folder, os.W_OK))
    if os.path.isdir(path) or not has_place or (os.path.exists(path) and not os.access(path, os.W_OK)):
        fail(f"{option}: cannot write {path}; give a file name in a folder that exists and is writable", status=2)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a write that fails, as on a full disk, without a traceback."""
    try:
        yield
    except OSError as error:
        fail(f"cannot write {path} ({error.strerror}), so it is as it was; make room there, or give another name")


def check_picture(path: Path, option: str) -> None:
    """The same for a picture's format, and for what draws it."""
    with user_errors():
        require("plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        fail(f"{option} must end in .png, .svg or .pdf, got {path}", status=2)


@contextmanager
def progress_bar(description: str, total: int | None = None, *, shown: bool = True) -> Iterator[Callable[..., None]]:
    """A bar that disappears when it is done. It gives rich's `Progress.update`, for the bar's one task."""
    console = _console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # What is printed meanwhile goes above the bar, unless it is meant for a file.
    shared, hidden = sys.stdout.isatty(), not (shown and console.is_terminal)
    with Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=shared) as bar:
        yield partial(bar.update, bar.add_task(description, total=total))


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A function to tell what is going on, and how many of how many steps are done. A log gets a line a stage."""
    is_log, stage = not _console(stderr=True).is_terminal, ""

    def note(doing: str, done: int, total: int) -> None:
        nonlocal stage
        if is_log and doing != stage:
            typer.echo(f"{doing} ({done} of {total})", err=True)
        stage = doing
        update(description=doing, completed=done, total=total)

    with progress_bar("") as update:
        yield note


def print_table(rows: Sequence[Sequence[str]], *, justify_right: bool = True) -> None:
    """Print rows of text, of which the first is the heading."""
    columns = (
        Column(name, justify="right" if place and justify_right else "left", overflow="fold")
        for place, name in enumerate(rows[0])
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*row)
    _console().print(table)


def print_result(result: dict[str, Any], json: bool, in_words: Callable[[dict[str, Any]], None]) -> None:
    """Print a result as JSON, or else for a reader."""
    if json:
        print_json(result)
    else:
        in_words(result)


def print_json(result: dict[str, Any]) -> None:
    """With the version of its format first."""
    typer.echo(to_json({"format": FORMAT_VERSION} | result))


def to_json(result: Any) -> str:
    """Strict JSON, with null for NaN and the infinities."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=1)
