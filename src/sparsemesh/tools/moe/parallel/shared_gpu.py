"""Several ranks of the symmetric-memory transport in one process, each on its own streams and SMs.

Processes take turns on a GPU, so only this makes the ranks' kernels race each other on one. Their pools are ordinary
tensors. One thread queues every rank's work, which is possible since no call here waits for the device.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsemesh.core.devices import gpu_of
from sparsemesh.hopper.launch import Plan
from sparsemesh.moe import reference
from sparsemesh.moe.api import as_experts, check_call
from sparsemesh.moe.parallel.symmetric.faults import Fault
from sparsemesh.moe.parallel.symmetric.memory import Mapping
from sparsemesh.moe.parallel.symmetric.pool import Layout, Pool
from sparsemesh.moe.parallel.symmetric.transport import Symmetric
from sparsemesh.moe.parallel.transport import apply
from sparsemesh.tools.check.findings import NOT_REPEATED, Tensors, flaw
from sparsemesh.tools.check.worker import Worker
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.spread import Scenario, joined

Result = TypeVar("Result")

_CYCLES_A_SECOND = 2e9
_LONGEST_DELAY = 3e-4
"""Seconds: longer than any kernel of a small layer runs."""
_QUEUEING = 2e-3
"""About the seconds that the host takes to queue one rank's step."""


def shared_gpu_worker(seconds: float, device: torch.device) -> Worker:
    """A process for a `SharedGPU`. By default a GPU has 8 queues, and a wait holds up every stream in its own."""
    return Worker(seconds, device, interpret=False, CUDA_DEVICE_MAX_CONNECTIONS="32")


class _Pool(Pool):
    before_launch: Callable[[], object] | None = None

    def run(self, plan: Plan, *arguments: Any) -> None:
        if self.before_launch:
            self.before_launch()
        super().run(plan, *arguments)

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
        layout = Layout(ranks, max_tokens, layer.model_width * layer.dtype.itemsize, layer.top_k)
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

    def pause(self, seconds: float) -> None:
        """Hold up the current stream."""
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))

    def jitter(self, chance: random.Random) -> None:
        """From now on hold up a third of the transport's kernels, each for a random time."""

        def delay() -> None:
            if chance.random() < 1 / 3:
                self.pause(chance.random() * _LONGEST_DELAY)

        for pool in self.pools:
            pool.before_launch = delay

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


def _same_bits(found: Sequence[Tensors], first: Sequence[Tensors]) -> Tensor:
    """On the device, so that the host goes on queueing. No result is NaN, unless it is wrong."""
    pairs = ((own[name], other[name]) for own, other in zip(found, first, strict=True) for name in own)
    return torch.stack([(one == other).all() for one, other in pairs]).all()


def race(
    scenario: Scenario, ranks: int, iterations: int, waves: int | None, device: torch.device, kind: Any = SharedGPU
) -> str | None:
    """Whether the ranks' results are accurate, and keep their bits however the ranks are delayed. None if they do.

    Two problems take turns, so that whatever is left in a pool is wrong for the next.
    """
    gpu = kind(ranks, scenario.layer, scenario.most_tokens, device, capacity_factor=ranks, waves=waves)
    spreads = [scenario.spread(ranks, device, seed) for seed in range(2)]
    shares = [[spread.share(rank) for rank in range(ranks)] for spread in spreads]

    def run(problem: int) -> list[Tensors]:
        gpu.pause(ranks * _QUEUEING)  # Or the rank that is queued last would always be the slowest.
        results: list[Tensors] = gpu.each(lambda rank: shares[problem][rank].run(gpu.layer(rank)))
        return results

    gpu.rehearse(lambda: _same_bits(*[run(problem) for problem in (0, 1, 0, 1)][::2]))
    firsts = [run(problem) for problem in range(2)]
    gpu.check()
    for spread, first in zip(spreads, firsts, strict=True):
        plain, exact = (case.run(reference.fused_moe) for case in (spread.whole, spread.whole.double()))
        for name, result in joined(first).items():
            if finding := flaw(name, result, plain[name], exact[name]):
                return finding
    gpu.jitter(random.Random(0))
    same = [_same_bits(run(iteration % 2), firsts[iteration % 2]) for iteration in range(iterations)]
    gpu.check()
    differing = iterations - int(torch.stack(same).sum())
    return f"{NOT_REPEATED}: {differing} of {iterations} iterations differ from the first" if differing else None
