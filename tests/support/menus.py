"""Compiling an op's menu in a process of its own."""

import io
import json
import runpy
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch

from sparsemesh.tools.check.worker import Worker


def _run(script, arguments, first_paths):
    """What a script prints, and its traceback if it fails."""
    sys.argv, sys.path[:0] = [script, *arguments], first_paths
    warnings.filterwarnings("error", "TRITON_DEFAULT_FP_FUSION")  # How Triton 3.9 tells of a kernel without `with_fma`.
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception:
            return printed.getvalue(), traceback.format_exc()
    return printed.getvalue(), None


def printed_by(script, *arguments, triton=""):
    """A script's JSON lines, under this version of Triton if `make test` has installed it."""
    folder = Path(sys.prefix) / f"triton-{triton}"
    first_paths = [str(path) for path in (Path(script).parent, folder) if path.is_dir()]
    # A worker begins with torch imported, and Triton not.
    with Worker(3600, torch.device("cpu"), interpret=False) as worker:
        printed, failure = worker.call(_run, str(script), list(map(str, arguments)), first_paths)
    assert failure is None, failure
    lines = list(map(json.loads, printed.splitlines()))
    assert lines[-1]["triton"].startswith(triton) or not folder.is_dir()
    return lines
