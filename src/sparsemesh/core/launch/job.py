"""Which ranks there are, which of them this process starts, and on what devices."""

import os
import socket
from typing import NamedTuple

import torch
import torch.distributed as dist

from sparsemesh.core.devices import host_memory

_GLOO_RANKS = 4
_BYTES_A_RANK = 2**28


class Job(NamedTuple):
    """The whole job, as one process that starts ranks sees it."""

    backend: str
    size: int
    timeout: float
    """The seconds that a rank may spend on one step."""
    local_size: int
    """The ranks on this machine."""
    gpus: int = 0
    """The GPUs that they spread over."""
    nodes: int = 1
    joined_as: tuple[int, int] | None = None
    """Under torchrun: the one rank that this process starts, and its number on this machine."""

    @property
    def own_ranks(self) -> range:
        """The ranks that this process starts."""
        return range(self.joined_as[0], self.joined_as[0] + 1) if self.joined_as else range(self.size)

    @property
    def leads(self) -> bool:
        """Whether this process speaks for the job."""
        return 0 in self.own_ranks

    @property
    def shares_gpus(self) -> bool:
        """Whether this machine's ranks take turns on its GPUs."""
        return 0 < self.gpus < self.local_size

    def device(self, rank: int) -> torch.device:
        """Where one of our own ranks keeps its tensors."""
        local_rank = self.joined_as[1] if self.joined_as else rank
        return torch.device("cuda", local_rank % self.gpus) if self.gpus else torch.device("cpu")

    def environment(self, rank: int) -> dict[str, str]:
        """What one of our own ranks needs on top of our environment."""
        # The contracts use unbatched sends on purpose, and torch would warn of their speed twice on every rank.
        variables = {"TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "false"}
        if self.shares_gpus:
            # NCCL refuses two ranks of one host on one GPU. So each rank passes for a host, and they talk by sockets.
            variables["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{rank}"
            variables["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        if not self.joined_as or (self.shares_gpus and self.nodes == 1):
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return variables


def is_under_torchrun() -> bool:
    """Whether this process is one of a job's."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _number(variable: str, default: int, least: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{variable} must be a whole number from {least}; got {text!r}. Unset it, or use torchrun")
    return int(text)


def _joined(backend: str, ranks: int | None, timeout: float, gpus: int) -> Job:
    size, rank = _number("WORLD_SIZE", 1, least=1), _number("RANK", 0, least=0)
    if rank >= size or not os.environ.get("MASTER_ADDR") or _number("MASTER_PORT", 0, least=0) not in range(1, 2**16):
        raise ValueError(
            "RANK and WORLD_SIZE are set, but they, MASTER_ADDR and MASTER_PORT do not describe a job; "
            "start this with torchrun, or unset them"
        )
    if ranks not in (None, size):
        raise ValueError(f"--ranks is {ranks}, but torchrun started {size}; leave --ranks out")
    local_size, local_rank = _number("LOCAL_WORLD_SIZE", 1, least=1), _number("LOCAL_RANK", 0, least=0)
    nodes = _number("GROUP_WORLD_SIZE", -(-size // local_size), least=1)
    return Job(backend, size, timeout, local_size, gpus, nodes, (rank, local_rank))


def plan_job(backend: str | None = None, ranks: int | None = None, timeout: float = 60) -> Job:
    """The torchrun job that started this process, or else a new one on this machine.

    By default that is NCCL with a rank for each GPU, and gloo with four ranks where there is none.
    """
    gpus = torch.cuda.device_count()
    backend = backend or ("nccl" if gpus and dist.is_nccl_available() else "gloo")
    if backend not in ("nccl", "gloo"):
        raise ValueError(f"--backend must be nccl or gloo; got {backend!r}")
    if backend == "nccl" and not (gpus and dist.is_nccl_available()):
        lack = "this build of torch has no NCCL" if gpus else "torch sees none"
        raise ValueError(f"--backend nccl needs an NVIDIA GPU, and {lack}; use --backend gloo")
    if not timeout > 0:
        raise ValueError(f"--timeout must be a positive number of seconds; got {timeout}")
    gpus = gpus if backend == "nccl" else 0
    if is_under_torchrun():
        return _joined(backend, ranks, timeout, gpus)
    size = (gpus or _GLOO_RANKS) if ranks is None else ranks
    if size not in range(1, (most := host_memory() // _BYTES_A_RANK) + 1):
        raise ValueError(f"--ranks must be from 1 to {most}, which is what this machine's memory holds; got {size}")
    return Job(backend, size, timeout, size, gpus)
