"""DTensor on a mesh of GPUs. Left to itself, torch would see the CPU, and draw and reshard in other ways."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, _random, placement_types

from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.ranks.devices import is_cuda
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import Rank, running_rank, this_rank
from sparsemesh.sim.ranks.state import restored, setting


def place_dtensors_on_gpus(patches: Patches) -> None:
    """A mesh that the program asks for on the CPU stays as torch has it."""
    reshard = vars(placement_types)["shard_dim_alltoall"]

    def either(input: Tensor, gather_dim: int, shard_dim: int, mesh: DeviceMesh, mesh_dim: int) -> Any:
        return (_all_to_all if is_cuda(mesh.device_type) else reshard)(input, gather_dim, shard_dim, mesh, mesh_dim)

    tracker = _Tracker()
    patches.value(_random, "_rng_tracker", tracker)
    patches.function([_random], "manual_seed", tracker.manual_seed)
    patches.function([_random], "is_rng_supported_mesh", lambda device_mesh: True)
    patches.function([placement_types], "shard_dim_alltoall", either)
    patches.method(DTensor, "__new__", _new)
    handlers = setting(lambda: dict(DTensor._op_dispatcher._custom_op_handlers), _set_handlers)
    patches.enter_context(restored([handlers]))
    this_rank().job.slots.append(handlers)


def _set_handlers(wanted: dict[Any, Any]) -> None:
    """`loss_parallel` puts its own among them for as long as a rank is inside it."""
    DTensor._op_dispatcher._custom_op_handlers.clear()
    DTensor._op_dispatcher._custom_op_handlers.update(wanted)


def _new(original: Callable[..., DTensor], kind: type, local_tensor: Tensor, spec: Any, **options: Any) -> DTensor:
    if is_cuda(spec.mesh.device_type):
        with unmetered():
            this_rank().devices.mark(local_tensor, True)
    return original(kind, local_tensor, spec, **options)


def _all_to_all(tensor: Tensor, gathered: int, sharded: int, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    """For a CPU, torch gathers the whole tensor on every rank. It has padded both dimensions to equal shards."""
    sent = torch.stack(tensor.tensor_split(mesh.size(mesh_dim), sharded))
    received = collectives.all_to_all_single(sent, None, None, (mesh, mesh_dim))
    return torch.cat(received.unbind(), gathered)


class _Tracker:
    """As torch's for CUDA: replicas draw the same numbers, and shards draw different ones."""

    distribute_region_enabled = True

    def __init__(self) -> None:
        self._agreed: set[Rank] = set()

    def manual_seed(self, seed: int, device_mesh: DeviceMesh) -> None:
        self._agreed.add(this_rank())
        torch.manual_seed(seed)

    @contextmanager
    def _distribute_region(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        """It takes one number from the generator, so checkpointing's second forward draws as its first did."""
        rank = running_rank()
        if rank is None or not rank.job.values or not is_cuda(spec.mesh.device_type):
            yield
            return
        self._agree(rank)
        places = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
        shard = [at for at, placement in places if not (placement.is_replicate() or placement.is_partial())]
        with unmetered():
            drawn = int(torch.randint(2**62, (), generator=generator))
            after = torch.get_rng_state()
        torch.default_generator.manual_seed(hash((drawn, *shard)))
        try:
            yield
        finally:
            torch.set_rng_state(after)

    def _agree(self, rank: Rank) -> None:
        """Before the first draw, torch hands rank 0's state to all."""
        if rank not in self._agreed:
            self._agreed.add(rank)
            dist.broadcast(state := torch.get_rng_state(), 0)
            with unmetered():
                if not torch.equal(state, torch.get_rng_state()):
                    rank.job.note("a rank has one generator, so DTensor gave rank 0's random state to the CPU's too")
            torch.set_rng_state(state)
