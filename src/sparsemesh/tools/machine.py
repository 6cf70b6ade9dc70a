"""What a result was measured on."""

import platform
import subprocess
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from sparsemesh import __version__


def version_of(package: str) -> str | None:
    """The installed version, or None."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """The commit, when running from a checkout of sparsemesh itself. New results and docs do not make it dirty."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None
    git = partial(subprocess.check_output, cwd=root, stderr=subprocess.DEVNULL, text=True)
    try:
        changes = git(["git", "diff", "--name-only", "HEAD", "--", ":!benchmarks/results", ":!docs"])
        return git(["git", "describe", "--always", "--abbrev=12"]).strip() + ("-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def default_device() -> torch.device:
    """The GPU if there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> dict[str, str | None]:
    """The device, the versions and the commit."""
    on_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "sparsemesh": __version__,
        "commit": _commit(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": version_of("triton"),
        "transformers": version_of("transformers"),
    }
