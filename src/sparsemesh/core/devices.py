"""The facts about a GPU that decide how kernels are launched on it, and the memory of its host."""

import os
from functools import cache
from typing import Any, NamedTuple

import torch


class GPU(NamedTuple):
    """A GPU, real or only compiled for."""

    name: str
    arch: int
    """Compute capability as one number: 90 for an H100. It is 0 for a GPU that is not NVIDIA's."""
    sms: int
    shared_memory: int
    """The most bytes of shared memory that one thread block may ask for."""

    @property
    def target(self) -> str:
        """What its tuning tables are filed under. The interpreter's times must never pass for a GPU's."""
        return "interpreter" if self == INTERPRETER else f"sm_{self.arch}"


# The interpreter poses as a Hopper with few SMs, so that persistent loops take several turns.
INTERPRETER = GPU("Triton's interpreter", arch=90, sms=3, shared_memory=227 * 1024)

TYPICAL_GPUS = {
    "sm_90": GPU("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024),
    "sm_100": GPU("NVIDIA B200", 100, 148, 227 * 1024),
    # An A100 with only the shared memory of the consumer GPUs, which is the least of any that is supported.
    "portable": GPU("NVIDIA A100", 80, 108, 99 * 1024),
}
"""One GPU for each menu of configs, to compile for and to ask about where there is none."""


@cache
def gpu_of(device: torch.device) -> GPU:
    """Describe the GPU behind a CUDA device. Kernels reach any other device only through the interpreter."""
    if device.type != "cuda":
        return INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:  # AMD's versions are not compute capabilities: an MI250 would pass for sm_90.
        return GPU(found.name, 0, found.multi_processor_count, 0)
    arch = 10 * found.major + found.minor
    return GPU(found.name, arch, found.multi_processor_count, found.shared_memory_per_block_optin)


def host_memory() -> int:
    """The bytes of this machine's own memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
