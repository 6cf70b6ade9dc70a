"""`sparsemesh run`. This process becomes a new Python, so the program finds nothing imported and nothing changed."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from sparsemesh.core.extras import require
from sparsemesh.tools.output import fail, user_errors

SETTINGS = {"allow_interspersed_args": False}
"""All that follows the target is the target's, `--help` and `--` included."""

_STARTUP = str(Path(__file__).with_name("startup"))


def _python_options() -> list[str]:
    """Those before `-m sparsemesh`, such as torchrun's `-u`. What an installer wrote into our script's is not meant."""
    *options, last = sys.orig_argv[1 : -len(sys.argv)] or [""]
    if not re.fullmatch(r"-[a-zA-Z]*m", last):
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        fail("Python's -E, -I and -S keep sparsemesh from being registered; leave them out", status=2)
    return options if last == "-m" else [*options, last[:-1]]


def run(
    target: Annotated[
        str, typer.Argument(metavar="MODULE_OR_SCRIPT", help="A file or a path is a script, and all else a module.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="It is a module, even if a file has that name.")] = False,
) -> None:
    """Run a Python program as it is, with experts_implementation="sparsemesh" on offer in transformers.

    Example: sparsemesh run trl.scripts.sft --config sft.yaml

    Example: torchrun --nproc-per-node 8 -m sparsemesh run train.py --steps 100
    """
    with user_errors():
        require("hf")
    is_script = not module and (os.path.isfile(target) or os.sep in target or target.endswith(".py"))
    command = [sys.executable, *_python_options(), "--" if is_script else "-m", target, *(arguments or ())]
    path = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})
