"""Which code does an op's work on a device."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from sparsemesh.core.arguments import is_autocasting
from sparsemesh.core.devices import GPU, INTERPRETER, gpu_of
from sparsemesh.core.graphs import allowing_setup
from sparsemesh.core.notices import warn_once


@cache
def why_missing() -> str | None:
    """Why no CUDA C++ can be compiled here, if that is so. torch's CUDA builds bring both packages along."""
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except Exception as error:  # A library that does not load raises one of several kinds.
        return f"NVRTC does not load ({error}); run `pip install 'cuda-bindings[all]'` for torch's version of CUDA"
    return None if version >= (12, 6) else f"NVRTC is version {version[0]}.{version[1]}, and 12.6 or newer is needed"


class Path(NamedTuple):
    """A way to run an op."""

    kernels: bool
    """GPU kernels, as against plain PyTorch."""
    reason: str
    hopper: bool = False
    """Whether the GPU and the dtype are ones that the Hopper kernels take."""

    def __str__(self) -> str:
        if self.hopper and (missing := why_missing()):
            return f"Triton kernels ({self.reason}; {missing})"
        if self.hopper:
            return f"Hopper and Triton kernels ({self.reason})"
        return f"{'Triton kernels' if self.kernels else 'plain PyTorch'} ({self.reason})"


_INTERPRETED = Path(True, "in Triton's interpreter")


def path_on(device: torch.device) -> Path:
    """The path for tensors on `device`, whatever their dtype."""
    return _path_on(device, os.environ.get("TRITON_INTERPRET") == "1")


@cache
def _path_on(device: torch.device, interpreting: bool) -> Path:
    if device.type != "cuda" and not (interpreting and device.type == "cpu"):
        return Path(False, f"the tensors are on the {device.type.upper()}")
    if find_spec("triton") is None:
        return Path(False, "Triton is not installed; run `pip install triton`")
    if interpreting:
        return _INTERPRETED
    if torch.version.hip is not None:
        return Path(False, "the kernels are for NVIDIA GPUs")
    gpu = gpu_of(device)
    if gpu.arch < 80:
        return Path(False, f"the kernels need sm_80 or newer, and this GPU is sm_{gpu.arch}")
    return Path(True, f"sm_{gpu.arch}", hopper=gpu.arch == 90)


def path_for(device: torch.device, dtype: torch.dtype) -> Path:
    """The path for arithmetic in `dtype` on `device`."""
    path = path_on(device)
    if path.kernels and dtype == torch.float64:
        return Path(False, "there are no float64 kernels; use bfloat16, float16 or float32")
    if path is _INTERPRETED and dtype == torch.bfloat16:
        return Path(False, "Triton's interpreter computes bfloat16 wrongly; unset TRITON_INTERPRET")
    return path._replace(hopper=False) if dtype == torch.float32 else path


def warn_if_slow(op: str, device: torch.device, reason: str) -> None:
    """Say that an op runs in plain PyTorch, unless that is all that the device could be expected to run."""
    if device.type != "cpu":
        warn_once(f"{op} takes the slow path: {Path(False, reason)}")


def kernels_run(op: str, device: torch.device, dtype: torch.dtype | None = None, unfit: str | None = None) -> bool:
    """Whether an op's kernels run. On a GPU, warn if they do not.

    Kernels that only read bits have no `dtype`. `unfit` is a reason of the op's own why they cannot take a call.
    """
    path = path_on(device) if dtype is None else path_for(device, dtype)
    if path.kernels and not unfit:
        return True
    warn_if_slow(op, device, unfit or path.reason)
    return False


def hopper_runs(op: str, gpu: GPU) -> bool:
    """Whether an op's Hopper kernels run on a GPU. Warn if only the compiler is missing."""
    if gpu.arch != 90 or gpu == INTERPRETER:
        return False
    if reason := why_missing():
        warn_once(f"{op} takes its portable kernels, which are slower on this GPU: {reason}")
    return not reason


def launching(device: torch.device) -> AbstractContextManager[object]:
    """Kernels are launched on the current device, whichever the tensors are on, and are loaded even in a capture."""
    if device.type != "cuda":
        return nullcontext()
    if device.index != torch.cuda.current_device():
        return _launching_elsewhere(device)
    return allowing_setup() if torch.cuda.is_current_stream_capturing() else nullcontext()


@contextmanager
def _launching_elsewhere(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device), allowing_setup() if torch.cuda.is_current_stream_capturing() else nullcontext():
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """For plain PyTorch that chooses its own dtypes."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()
