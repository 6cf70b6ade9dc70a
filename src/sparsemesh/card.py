"""The facts about a GPU that decide how kernels are launched on it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    """A GPU, real or only compiled for."""

    arch: int
    """Compute capability as one number: 90 for an H100."""
    multiprocessors: int
    shared_memory: int
    """The most bytes of shared memory that one thread block may ask for."""

    @property
    def has_tma(self) -> bool:
        """Whether the card has the tensor memory accelerator, which copies whole tiles."""
        return self.arch >= 90


# The interpreter poses as a Hopper with few multiprocessors, so that persistent loops take several turns.
INTERPRETER = Card(arch=90, multiprocessors=3, shared_memory=227 * 1024)


@cache
def card_of(device: torch.device) -> Card:
    """Describe the card behind a CUDA device. Kernels reach any other device only through the interpreter."""
    if device.type != "cuda":
        return INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)
