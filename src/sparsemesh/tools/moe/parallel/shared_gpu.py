"""Several ranks of the symmetric-memory transport in one process, each on its own streams and SMs.

Processes take turns on a GPU, so only this makes the ranks' kernels race each other on one. Their pools are ordinary
tensors. One thread queues every rank's work, which is possible since no call here waits for the device.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsemesh.core.devices import gpu_of
from sparsemesh.moe.api import as_experts
from sparsemesh.moe.arguments import check_call
from sparsemesh.moe.parallel.symmetric.faults import Fault
from sparsemesh.moe.parallel.symmetric.memory import Mapping
from sparsemesh.moe.parallel.symmetric.pool import Layout, Pool
from sparsemesh.moe.parallel.symmetric.transport import Symmetric, pool_row_bytes
from sparsemesh.moe.parallel.transport import apply
from sparsemesh.tools.check.worker import Worker
from sparsemesh.tools.moe.cases import Layer

Result = TypeVar("Result")


def shared_gpu_worker(seconds: float, device: torch.device) -> Worker:
    """A process for a `SharedGPU`. By default a GPU has 8 queues, and a wait holds up every stream in its own."""
    return Worker(seconds, device, interpret=False, CUDA_DEVICE_MAX_CONNECTIONS="32")


class _Pool(Pool):
    def raise_if_alarmed(self) -> None:
        """A rank that raised in the middle of a step would leave those that were queued before it waiting."""

    def check_at(self, event: Any) -> None:
        """So would one that waited, since the later ranks' work is not queued yet."""

    def check(self) -> None:
        super().check()
        super().raise_if_alarmed()


class SharedGPU:
    """`ranks` ranks for layers up to this one's sizes."""

    def __init__(
        self, ranks: int, layer: Layer, max_tokens: int, device: torch.device,
        *, capacity_factor: float | None = None, waves: int | None = None, seconds: float = 5,
    ) -> None:  # fmt: skip
        layout = Layout(ranks, max_tokens, pool_row_bytes(layer.model_width, layer.dtype, layer.fp8), layer.top_k)
        memories = [torch.zeros(layout.places[-1], dtype=torch.uint8, device=device) for _ in range(ranks)]
        addresses, self.device = tuple(each.data_ptr() for each in memories), memories[0].device
        sms = max(gpu_of(self.device).sms // ranks, 1)
        self.transports = [
            Symmetric(None, ranks, self.device, max_tokens, capacity_factor, waves, seconds) for _ in memories
        ]
        self.pools = [
            _Pool(Mapping(own, addresses), layout, rank, seconds, self.transports[rank].found_inf, sms)
            for rank, own in enumerate(memories)
        ]
        for transport, pool in zip(self.transports, self.pools, strict=True):
            transport.pool = pool
        self.streams = [self.pools[0].streams.Stream() for _ in memories]

    def layer(self, rank: int) -> Callable[..., Tensor]:
        """One rank's function, which is called like `fused_moe`."""

        def call(x: Tensor, indices: Tensor, weights: Tensor, *given: Any, config: Any = None, **more: Any) -> Tensor:
            experts = as_experts(*given, **more)
            dtype = check_call(x, indices, weights, experts, config)
            return apply(self.transports[rank], x, indices, weights, experts, config, dtype)

        return call

    def each(self, work: Callable[[int], Result]) -> list[Result]:
        """Queue `work(rank)` for every rank, after what the current stream has. That stream then waits for them all."""
        outer, results = torch.cuda.current_stream(), []
        for stream in self.streams:
            stream.wait_stream(outer)
        for rank, stream in enumerate(self.streams):
            with torch.cuda.stream(stream):
                results.append(work(rank))
        for stream in self.streams:
            outer.wait_stream(stream)
        return results

    def take_turns(self) -> None:
        """From now on each GEMM gets the grid that it has on a GPU of its own, and with it all of L2."""
        for pool in self.pools:
            pool.for_gemms = gpu_of(self.device).sms

    def rehearse(self, work: Callable[[], object]) -> None:
        """Run with a fault already set, so that nothing waits. That loads every kernel, and allocates every buffer.

        Either may wait for the device, which a rank that waits for one not yet queued would never let finish.
        """
        for pool in self.pools:
            pool.faults.fill_(int(Fault.refused))
        work()
        self.pools[0].streams.synchronize(self.device)
        for pool in self.pools:
            pool.clear()

    def check(self) -> None:
        """Wait for the device, and raise RuntimeError if a rank has failed."""
        for pool in self.pools:
            pool.check()
