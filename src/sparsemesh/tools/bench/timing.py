"""The one way that anything here is timed.

Variants take turns of about 40 ms until each has run for 200 ms, so that all see the same temperature and the GPU
has settled at its power limit. L2 is flushed before every call.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, TypeVar

import torch

Result = TypeVar("Result")
Work = Callable[[], object]
Turn = Callable[[], list[float]]
"""It times some calls, and gives the milliseconds of each."""

TURN_MS = 40
LEAST_TURNS = 5
_MOST_CALLS_A_TURN = 1000
_FLUSH_BYTES = 256 * 2**20


class Timing(TypedDict):
    """The calls of one variant."""

    ms: float
    """The median."""
    spread: float
    """The distance between the quartiles, as a share of the median."""
    calls: int


def captured(work: Work) -> Work:
    """The same work as a CUDA graph. It must have run once already, so that nothing compiles during the capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def in_graph(work: Work, device: torch.device) -> Work:
    """On a GPU, the same work as a graph. The caller keeps its inputs alive."""
    if device.type != "cuda":
        return work
    work()
    return captured(work)


def run_each(calls: Sequence[Callable[[Any], object]], argument: object) -> None:
    """Several calls as one piece of work, for those that are shorter than the launch of a graph. No result is kept."""
    for call in calls:
        call(argument)


def flush_buffer(device: torch.device) -> torch.Tensor:
    """Memory that is written before every call, to empty L2."""
    return torch.empty(_FLUSH_BYTES if device.type == "cuda" else 0, dtype=torch.uint8, device=device)


def time_calls(work: Work, calls: int, flush: torch.Tensor) -> list[float]:
    """The milliseconds of each of several calls."""
    if not flush.is_cuda:
        times = []
        for _ in range(calls):
            began = time.perf_counter()
            work()
            times.append(1e3 * (time.perf_counter() - began))
        return times
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(calls)]
    for start, end in events:
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def time_host(work: Work, calls: int, device: torch.device) -> tuple[list[float], list[float]]:
    """The milliseconds that the host spends in each of several calls, and those until the device has done too.

    The device is idle at the start of each, so no full queue holds the host up.
    """
    wait, host, whole = partial(torch.get_device_module(device).synchronize, device), [], []
    wait()
    for _ in range(calls):
        began = time.perf_counter()
        work()
        host.append(1e3 * (time.perf_counter() - began))
        wait()
        whole.append(1e3 * (time.perf_counter() - began))
    return host, whole


def with_peak(work: Callable[[], Result], device: torch.device) -> tuple[Result, int | None]:
    """What the work returns, and on a GPU the most bytes that were allocated meanwhile, earlier ones included."""
    if device.type != "cuda":
        return work(), None
    torch.cuda.reset_peak_memory_stats(device)
    return work(), torch.cuda.max_memory_allocated(device)


def reorder(order: list[str], turns: int) -> list[str]:
    """The order after this many turns each, so that no variant always inherits the clocks of the same neighbour."""
    return order[1:] + order[:1] if turns % 2 else order[::-1]


def calls_a_turn(ms: float, most: int = _MOST_CALLS_A_TURN) -> int:
    """How many calls of that length fill a turn."""
    return min(math.ceil(TURN_MS / ms), most)


def take_turns(turns: Mapping[str, Turn], rounds: int, least_ms: float = 0) -> dict[str, list[float]]:
    """The milliseconds of every call, from `rounds` turns each, and then more until each has run for `least_ms`."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    order, done = list(turns), 0
    while done < rounds or any(sum(times) < least_ms for times in samples.values()):
        for name in order:
            samples[name] += turns[name]()
        done += 1
        order = reorder(order, done)
    return samples


def measure(
    variants: Mapping[str, Work], device: torch.device, switch_to: Callable[[str], object] = lambda name: None,
    longer: int = 1,
) -> dict[str, Timing]:  # fmt: skip
    """Time the variants against each other. `switch_to` gets a variant's name before each of its turns, untimed."""
    flush = flush_buffer(device)

    def turn(name: str, calls: int) -> list[float]:
        switch_to(name)
        return time_calls(variants[name], calls, flush)

    turns = {name: partial(turn, name, calls_a_turn(min(turn(name, 2)))) for name in variants}
    rounds = longer * LEAST_TURNS
    return {name: summarize(times) for name, times in take_turns(turns, rounds, rounds * TURN_MS).items()}


def summarize(times: list[float]) -> Timing:
    """The median and the spread of some milliseconds."""
    low, median, high = statistics.quantiles(times, n=4)
    return Timing(ms=median, spread=(high - low) / median, calls=len(times))
