"""Memory that every rank of a group can address. torch's private names for it stay here."""

import socket
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.backends import launching, path_on, why_missing
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.groups import meeting_place, own_gpu
from sparsemesh.moe.parallel.terms import agree, upload

MOST_RANKS = 32
_TRIAL_BYTES = 1024


class Mapping(NamedTuple):
    """One allocation on each rank."""

    own: Tensor
    """uint8."""
    addresses: tuple[int, ...]
    """Of every rank's, as this rank's kernels reach them."""
    handle: Any = None
    """The peers' allocations stay mapped while this lives."""


def allocate(size: int, group: dist.ProcessGroup, device: torch.device) -> Mapping:
    """`size` bytes on each rank. All ranks call this together."""
    import torch.distributed._symmetric_memory as symmetric_memory

    if group.size() == 1:  # There is nobody to map it.
        own = torch.empty(size, dtype=torch.uint8, device=device)
        return Mapping(own, (own.data_ptr(),))
    with launching(device):
        own = symmetric_memory.empty(size, dtype=torch.uint8, device=device)
        handle = symmetric_memory.rendezvous(own, group)
    # These are the starts of whole blocks, from which torch may have cut the tensors.
    blocks = handle.buffer_ptrs
    return Mapping(own, tuple(block + own.data_ptr() - blocks[group.rank()] for block in blocks), handle)


def own_device(group: dist.ProcessGroup) -> torch.device:
    """Where this rank's pool would lie."""
    return own_gpu(group) if torch.cuda.is_available() else torch.device("cpu")


def why_unfit(device: torch.device) -> str | None:
    """Why the transport's kernels cannot run on a device, if they cannot."""
    if device.type != "cuda":
        return "there is no GPU, and the simulator models only collectives"
    if not (path := path_on(device)).hopper:
        return f"its kernels are for sm_90, and {gpu_of(device).name} runs {path}"
    return why_missing()


def _everyones(group: dist.ProcessGroup, *numbers: int) -> list[tuple[int, ...]]:
    """For each number, all ranks' values."""
    device = meeting_place(group)
    own = upload(numbers, device).expand(group.size(), -1)
    return list(zip(*agree(group, device, {"the step": "mapping memory"}, [own])[1], strict=True))


def why_unmappable(group: dist.ProcessGroup) -> str | None:
    """Why the group cannot use the transport. All ranks call this together, and all get a reason or none does."""
    device = own_device(group)
    reason = why_unfit(device)
    unfit, hosts, gpus = _everyones(group, bool(reason), zlib.crc32(socket.gethostname().encode()), device.index or 0)
    if any(unfit):
        return reason or f"rank {unfit.index(1)} cannot run its kernels"
    if group.size() > MOST_RANKS:
        return f"the group has more than {MOST_RANKS} ranks"
    if len(set(hosts)) > 1:
        return "the ranks are on several machines"
    # Asked first, since a rendezvous that fails on some ranks only leaves the others waiting.
    others = {gpu for gpu in gpus if gpu != (device.index or 0) and gpu < torch.cuda.device_count()}
    if any(*_everyones(group, not all(torch.cuda.can_device_access_peer(device, gpu) for gpu in others))):
        return "some of the GPUs have no access to each other's memory"
    trial = []  # It lives until all ranks are done with it.
    try:
        trial.append(allocate(_TRIAL_BYTES, group, device))
    except RuntimeError as error:
        reason = f"torch's symmetric memory failed: {str(error).splitlines()[0]}"
    (failed,) = _everyones(group, bool(reason))
    return reason or (f"torch's symmetric memory failed on rank {failed.index(1)}" if any(failed) else None)
