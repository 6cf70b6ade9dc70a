"""What the tuner asks of an op, and the timing that runs inside its worker."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any, Protocol

import torch

from sparsemesh.tools.bench.timing import Work, calls_a_turn, flush_buffer, run_each, time_calls, time_host
from sparsemesh.tools.check.vetting import Probe
from sparsemesh.tools.check.worker import hold
from sparsemesh.tools.tune.race import HOST, Times

_FEW_CALLS = 5
_HEAVY_MS = 0.25
"""Longer calls take turns as in the benchmarks. They bring a GPU to its power limit, where another config may win."""


class Job(Protocol):
    """One op at shapes that one probe stands for. It is sent to other processes: make it a frozen dataclass."""

    @property
    def probe(self) -> Probe:
        """Where its configs are compiled and checked."""

    @property
    def shapes(self) -> Sequence[Any]:
        """One for each row to write, with neighbours together."""

    @property
    def tokens(self) -> Sequence[int]:
        """The token count of each shape."""

    @property
    def multi_rank(self) -> bool:
        """Whether the shapes are one rank's part of an op that spans several."""

    def launches(self, shape: Any, device: torch.device) -> Mapping[str, Sequence[Callable[[Any], object]]]:
        """For each kind of input, the calls to time as one: each is the op on such inputs, given its config."""


class _Track:
    """The inputs of one shape, and each config's CUDA graphs on them."""

    def __init__(self, job: Job, shape: Any, device: torch.device) -> None:
        self.launches, self.flush = job.launches(shape, device), flush_buffer(device)
        self.works: dict[tuple[str, str], Work] = {}
        self.host_ms: dict[str, float] = {}
        # No two graphs run at once, so all can keep their temporaries in the same memory.
        self.pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, work: Work) -> Work:
        if self.pool is None:
            return work
        work()  # Nothing may be compiled or loaded during a capture, and any shape may be the first to need a kernel.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool):
            work()
        return graph.replay


def prepare(job: Job, shape: Any, device: torch.device) -> None:
    """Make a shape's inputs. A failure here is no config's fault."""
    hold(_Track, job, shape, device)


def take_turn(job: Job, shape: Any, name: str, device: torch.device) -> Times:
    """Time some calls of one config on each kind of input, from a cold L2."""
    track, times = hold(_Track, job, shape, device), {}
    for kind, launches in track.launches.items():
        if (name, kind) not in track.works:
            track.works[name, kind] = track.capture(partial(run_each, launches, job.probe.op.configs[name]))
    for kind in track.launches:
        calls = time_calls(track.works[name, kind], 1, track.flush)
        if more := (calls_a_turn(calls[0]) if calls[0] > _HEAVY_MS else _FEW_CALLS) - 1:
            calls += time_calls(track.works[name, kind], more, track.flush)
        times[kind] = median(calls) / len(track.launches[kind])
    if track.pool is None:
        return times
    if name not in track.host_ms:
        launches = next(iter(track.launches.values()))
        host, _ = time_host(partial(run_each, launches, job.probe.op.configs[name]), _FEW_CALLS, device)
        track.host_ms[name] = min(host) / len(launches)  # The first call may have to plan for new addresses.
    return times | {HOST: track.host_ms[name]}
