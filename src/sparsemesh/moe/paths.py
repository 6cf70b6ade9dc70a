"""Which code does the arithmetic for a device and dtype."""

import os
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from sparsemesh.card import card_of
from sparsemesh.hopper.compiler import why_missing


class Path(NamedTuple):
    """A way to run the layer."""

    kernels: bool
    """GPU kernels, as against plain PyTorch."""
    reason: str
    hopper: bool = False
    """Whether the card and the dtype are ones that the Hopper kernels take."""

    def __str__(self) -> str:
        if self.hopper and (missing := why_missing()):
            return f"Triton kernels ({self.reason}; {missing})"
        if self.hopper:
            return f"Hopper and Triton kernels ({self.reason})"
        return f"{'Triton kernels' if self.kernels else 'plain PyTorch'} ({self.reason})"


def path_for(device: torch.device, dtype: torch.dtype) -> Path:
    """The path that `fused_moe` takes for tensors on `device`, computing in `dtype`."""
    return _path_for(device, dtype, os.environ.get("TRITON_INTERPRET") == "1")


@cache
def _path_for(device: torch.device, dtype: torch.dtype, interpreting: bool) -> Path:
    if device.type != "cuda" and not (interpreting and device.type == "cpu"):
        return Path(False, f"the tensors are on the {device.type.upper()}")
    if dtype == torch.float64:
        return Path(False, "there are no float64 kernels; use bfloat16, float16 or float32")
    if find_spec("triton") is None:
        return Path(False, "Triton is not installed; run `pip install triton`")
    if interpreting:
        if dtype == torch.bfloat16:
            return Path(False, "Triton's interpreter computes bfloat16 wrongly; unset TRITON_INTERPRET")
        return Path(True, "in Triton's interpreter")
    if torch.version.hip is not None:
        return Path(False, "the kernels are for NVIDIA cards")
    card = card_of(device)
    if card.arch < 80:
        return Path(False, f"the kernels need sm_80 or newer, and this card is sm_{card.arch}")
    return Path(True, f"sm_{card.arch}", hopper=card.arch == 90 and dtype != torch.float32)
