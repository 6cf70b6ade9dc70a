"""What code has to mind while a CUDA graph is captured.

A first call loads kernels and makes cuBLAS's handle, which CUDA by default forbids while any stream captures. Neither
belongs in the graph, so they are safe, and a thread may lift the ban for itself.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_SIGNS = ("stream is capturing", "during capture", "CUDA_ERROR_STREAM_CAPTURE", "cublasCreate")
"""One of them is in the message of whichever library a capture has stopped."""
_kept: dict[int, object] = {}


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device goes into a graph. A trace by `torch.compile` does not count."""
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


@cache
def _driver() -> ctypes.CDLL:
    """Not through `cuda.bindings`, which only the Hopper kernels require."""
    return ctypes.CDLL("libcuda.so.1")


@contextmanager
def allowing_setup() -> Iterator[None]:
    """Inside a capture, let this thread do what a first call does. If CUDA still objects, say how to avoid it."""
    mode = ctypes.c_int(_RELAXED)
    is_lifted = torch.version.hip is None and _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _SIGNS):
            raise
        raise RuntimeError(
            "CUDA refused a step of this call inside a graph's capture; make the same call once before you capture it"
        ) from error
    finally:
        if is_lifted:
            _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def prepare_cublas(like: Tensor) -> None:
    """Inside a capture, give this thread its handle of cuBLAS, which torch would fail to make at its first matmul."""
    if is_capturing(like.device):
        with allowing_setup():
            torch.cuda.current_blas_handle()


def refuse_first_call(what: str, device: torch.device) -> None:
    """Before a step that waits for the device, and that later calls skip."""
    if is_capturing(device):
        raise RuntimeError(f"{what} cannot run for the first time in a CUDA graph; run it once before the capture")


def keep_for_graphs(owner: object) -> None:
    """A graph holds only addresses, and torch does not say when it is gone. So what it reads is never freed."""
    _kept[id(owner)] = owner
