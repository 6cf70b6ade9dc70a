"""Measure the files of benchmarks/results/ again: `python benchmarks/regenerate.py [NAME]...`, and then `make docs`."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import typer
from recipes import GPUS, RECIPES

from sparsemesh.tools.check.worker import usable_cores
from sparsemesh.tools.machine import default_device, describe, version_of
from sparsemesh.tools.output import fail, warn

ROOT = Path(__file__).resolve().parents[1]
INDUCTOR_CACHE = ROOT / "build" / "inductor"
Files = Mapping[str, Path | None]


class Stage(StrEnum):
    """Other work may run beside the first, but not beside the second."""

    compile = "compile"
    time = "time"


def _is_current(path: Path, commit: str | None) -> bool:
    try:
        return json.loads(path.read_text())["machine"]["commit"] == commit
    except (OSError, ValueError, KeyError):
        return False


def _other_triton(name: str) -> Path | None:
    """Where `make test` puts the version that a recipe needs, unless that is the installed one."""
    wanted = RECIPES[name].triton
    return ROOT / ".venv" / f"triton-{wanted}" if wanted and not str(version_of("triton")).startswith(wanted) else None


def _gpu_for(name: str) -> str | None:
    return next((gpu.upper() for gpu in GPUS if name.endswith(f"-{gpu}")), None)


def _obstacle(name: str, device: str, files: Files) -> str | None:
    """Without its peers a result would be made all the same, and would replace one that has them."""
    recipe, triton = RECIPES[name], _other_triton(name)
    if (gpu := _gpu_for(name)) and gpu not in device:
        return f"it needs an {gpu}, and this machine has: {device}"
    if absent := [package for package in recipe.packages if not version_of(package)]:
        return f"run `pip install {' '.join(absent)}`"
    if lacking := [option for option in re.findall(r"{(\w+)}", recipe.command) if files.get(option, True) is None]:
        return f"give --{lacking[0].replace('_', '-')}"
    return f"run `make {triton.relative_to(ROOT)}`" if triton and not triton.is_dir() else None


def _python(name: str, command: str, files: Files, seconds: float, **variables: str) -> bytes | None:
    """What a command of this recipe prints, or None if it fails."""
    # Unless it is told a folder, inductor moves Triton's cache for the rest of the process, away from the rehearsed.
    environment = {"TRITON_CACHE_DIR": str(Path.home() / ".triton" / "cache"), **os.environ, **variables}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(INDUCTOR_CACHE)
    if triton := _other_triton(name):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(triton), os.environ.get("PYTHONPATH"))))
    if not _gpu_for(name):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    words = [sys.executable, *(word.format_map(files) for word in command.split())]
    try:
        return subprocess.check_output(words, cwd=ROOT, env=environment, timeout=seconds)
    except subprocess.SubprocessError as error:
        warn(f"{name}: {error}")
        return None


def _rehearse(names: list[str], seconds: float) -> None:
    jobs = {(command, RECIPES[name].triton): name for name in names for command in RECIPES[name].rehearsals}
    typer.echo(f"Compiling, in {len(jobs)} processes")
    with ThreadPoolExecutor(usable_cores()) as threads:
        for (command, _), name in jobs.items():
            threads.submit(_python, name, command, {}, seconds, TORCHINDUCTOR_COMPILE_THREADS="1")


def _measure(name: str, path: Path, files: Files, seconds: float) -> bool:
    """The earlier result stays until the new one is whole."""
    # What inductor chose on a busy GPU could be slower than its best.
    for choice in INDUCTOR_CACHE.rglob("*.best_config"):
        choice.unlink()
    command, unfinished, began = RECIPES[name].command, path.with_suffix(".unfinished"), time.monotonic()
    if (printed := _python(name, command, {**files, "output": unfinished}, seconds)) is None:
        return False
    if "{output}" in command:
        typer.echo(printed, nl=False)
    else:
        unfinished.write_bytes(printed)
    unfinished.replace(path)
    typer.echo(f"{name}: measured in {time.monotonic() - began:.0f} s")
    return True


def _file_option(about: str) -> object:
    return typer.Option(exists=True, dir_okay=False, resolve_path=True, help=about)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Such as moe-h100 or 'simulator-*'. Default: all.")] = None,
    output_dir: Annotated[Path, typer.Option(exists=True, file_okay=False, writable=True, resolve_path=True)] = (
        ROOT / "benchmarks" / "results"
    ),
    cub: Annotated[Path | None, _file_option("As for `sparsemesh bench select`.")] = None,
    nccl_times: Annotated[Path | None, _file_option("The published times, for simulator_links.py.")] = None,
    only: Annotated[Stage | None, typer.Option(help="Default: both.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Also redo the results of this commit.")] = False,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="For each command.")] = 3600,
) -> None:
    """Measure each result that is not from this commit. If it is stopped, run it again and it goes on."""
    if unknown := [pattern for pattern in names or () if not any(fnmatch(name, pattern) for name in RECIPES)]:
        fail(f"no result is named {unknown[0]!r}; there are {', '.join(RECIPES)}", status=2)
    paths = {name: output_dir / f"{name}.json" for each in names or ["*"] for name in RECIPES if fnmatch(name, each)}
    machine, files = describe(default_device()), {"cub": cub, "nccl_times": nccl_times}
    due = [name for name, path in paths.items() if again or not _is_current(path, machine["commit"])]
    skipped = {name: why for name in due if (why := _obstacle(name, str(machine["device"]), files))}
    for name, why in skipped.items():
        warn(f"{name} is skipped: {why}")
    ready = [name for name in due if name not in skipped]
    typer.echo(f"Of {len(paths)} results, {len(paths) - len(due)} are from this commit, and {len(ready)} will be made")
    if only != Stage.time:
        _rehearse(ready, timeout)
    failed = [name for name in ready if only != Stage.compile and not _measure(name, paths[name], files, timeout)]
    if failed or skipped:
        fail(f"these are as they were: {', '.join([*failed, *skipped])}")


if __name__ == "__main__":
    typer.run(main)
