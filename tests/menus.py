"""Compiling an op's menu in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def printed_by(script, *arguments, triton=""):
    """A script's JSON lines, under this version of Triton if `make test` has installed it."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if (folder := Path(sys.prefix) / f"triton-{triton}").is_dir():
        environment["PYTHONPATH"] = str(folder)
    result = subprocess.run([sys.executable, script, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    lines = list(map(json.loads, result.stdout.splitlines()))
    assert lines[-1]["triton"].startswith(triton) or not folder.is_dir()
    return lines
