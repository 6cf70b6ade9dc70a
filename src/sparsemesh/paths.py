"""Which code does an op's work on a device."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from sparsemesh.card import INTERPRETER, Card, card_of
from sparsemesh.hopper.compiler import why_missing
from sparsemesh.notices import warn_once


class Path(NamedTuple):
    """A way to run an op."""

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


INTERPRETED = Path(True, "in Triton's interpreter")


def path_on(device: torch.device) -> Path:
    """The path for tensors on `device`, whatever an op makes of their dtype."""
    return _path_on(device, os.environ.get("TRITON_INTERPRET") == "1")


@cache
def _path_on(device: torch.device, interpreting: bool) -> Path:
    if device.type != "cuda" and not (interpreting and device.type == "cpu"):
        return Path(False, f"the tensors are on the {device.type.upper()}")
    if find_spec("triton") is None:
        return Path(False, "Triton is not installed; run `pip install triton`")
    if interpreting:
        return INTERPRETED
    if torch.version.hip is not None:
        return Path(False, "the kernels are for NVIDIA cards")
    card = card_of(device)
    if card.arch < 80:
        return Path(False, f"the kernels need sm_80 or newer, and this card is sm_{card.arch}")
    return Path(True, f"sm_{card.arch}", hopper=card.arch == 90)


def hopper_runs(op: str, card: Card) -> bool:
    """Whether an op's Hopper kernels run on a card. Warn if only the compiler is missing."""
    if card.arch != 90 or card == INTERPRETER:
        return False
    if reason := why_missing():
        warn_once(f"{op} takes its portable kernels, which are slower on this card: {reason}")
    return not reason


def launching(device: torch.device) -> AbstractContextManager[object]:
    """Kernels are launched on the current device, whichever the tensors are on."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()
