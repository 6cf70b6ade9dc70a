"""Time and bandwidth of collectives over a sweep of sizes, by the conventions of nccl-tests."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sparsemesh.core.groups import all_gather_single, reduce_scatter_single
from sparsemesh.core.launch import Rank, RankError
from sparsemesh.tools.bench.timing import LEAST_TURNS, calls_a_turn, summarize

_ITEM_BYTES = torch.float32.itemsize
_CHUNK_ALIGNMENT = 16
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


class _Values(NamedTuple):
    """A buffer of `length` values on each rank. They are small whole numbers, so that float32 sums are exact."""

    length: int
    rank: int
    ranks: int
    device: torch.device

    def of(self, source: int, part: int | None = None) -> torch.Tensor:
        """A rank's buffer, or one of its `ranks` equal parts."""
        length = self.length if part is None else self.length // self.ranks
        start = length * (part or 0)
        return torch.arange(start, start + length, device=self.device).remainder_(1021).float() + _offset(source)

    def total(self, part: int | None = None) -> torch.Tensor:
        """The sum over the ranks."""
        return (self.of(0, part) - _offset(0)) * self.ranks + sum(map(_offset, range(self.ranks)))


def _offset(source: int) -> int:
    return 1 + 37 * source % 1019


class _Call(NamedTuple):
    run: Callable[[], object]
    output: torch.Tensor
    expected: torch.Tensor | None


def _all_reduce(values: _Values) -> _Call:
    buffer = values.of(values.rank)
    return _Call(partial(dist.all_reduce, buffer), buffer, values.total())


def _all_gather(values: _Values) -> _Call:
    expected = torch.cat([values.of(source, source) for source in range(values.ranks)])
    output = torch.zeros_like(expected)
    return _Call(partial(all_gather_single, output, values.of(values.rank, values.rank)), output, expected)


def _reduce_scatter(values: _Values) -> _Call:
    expected = values.total(values.rank)
    output = torch.zeros_like(expected)
    return _Call(partial(reduce_scatter_single, output, values.of(values.rank)), output, expected)


def _all_to_all(values: _Values) -> _Call:
    expected = torch.cat([values.of(source, values.rank) for source in range(values.ranks)])
    output = torch.zeros_like(expected)
    return _Call(partial(dist.all_to_all_single, output, values.of(values.rank)), output, expected)


def _broadcast(values: _Values) -> _Call:
    buffer = values.of(values.rank)
    return _Call(partial(dist.broadcast, buffer, 0), buffer, values.of(0))


def _reduce(values: _Values) -> _Call:
    buffer = values.of(values.rank)
    return _Call(partial(dist.reduce, buffer, 0), buffer, values.total() if values.rank == 0 else None)


def _send_recv(values: _Values) -> _Call:
    source, destination = ((values.rank + step) % values.ranks for step in (-1, 1))
    sent = values.of(values.rank)
    output = torch.zeros_like(sent)
    batch = [dist.P2POp(dist.isend, sent, destination), dist.P2POp(dist.irecv, output, source)]

    def wait() -> None:
        for handle in dist.batch_isend_irecv(batch):
            handle.wait()

    return _Call(wait, output, values.of(source))


class Collective(NamedTuple):
    """An op of the sweep."""

    prepare: Callable[[_Values], _Call]
    bus_factor: Callable[[int], float]
    """Bus bandwidth over algorithm bandwidth, by the number of ranks."""
    in_chunks: bool = False
    """Whether its size is that of a buffer with a chunk for each rank."""


OPS = {
    "all_reduce": Collective(_all_reduce, lambda ranks: 2 * (ranks - 1) / ranks),
    "all_gather": Collective(_all_gather, lambda ranks: (ranks - 1) / ranks, in_chunks=True),
    "reduce_scatter": Collective(_reduce_scatter, lambda ranks: (ranks - 1) / ranks, in_chunks=True),
    "all_to_all": Collective(_all_to_all, lambda ranks: (ranks - 1) / ranks, in_chunks=True),
    "broadcast": Collective(_broadcast, lambda _: 1),
    "reduce": Collective(_reduce, lambda _: 1),
    "send_recv": Collective(_send_recv, lambda _: 1),
}


def parse_size(text: str, option: str) -> int:
    """Bytes, from such as 4096, 64K or 1GiB. As in nccl-tests, every unit is a power of 1024."""
    found = re.fullmatch(r"(\d{1,15}) ?(?:([KMG])(?:i?B)?|B)?", text.strip(), re.IGNORECASE | re.ASCII)
    if not found or int(found[1]) == 0:
        raise ValueError(f"{option} must be a positive number of bytes, such as 4096, 64K or 1G; got {text!r}")
    return int(found[1]) * _UNITS[(found[2] or "").upper()]


def show_size(size: int) -> str:
    """Such as 64 KiB. A size that no unit divides stays in bytes."""
    unit = next(unit for unit in reversed(_UNITS) if size % _UNITS[unit] == 0)
    return f"{size // _UNITS[unit]} {unit}{'i' * bool(unit)}B"


def plan_sweep(ops: Sequence[str], least: int, most: int, factor: int, ranks: int) -> dict[str, list[int]]:
    """Each op's sizes, rounded down to whole values or aligned chunks. An op that has none cannot run."""
    if least > most:
        raise ValueError(f"--min-size is {show_size(least)}, above --max-size, {show_size(most)}; lower it")
    sizes = [least * factor**power for power in range(most.bit_length()) if least * factor**power <= most]
    sweep = {}
    for op in ops:
        grain = _CHUNK_ALIGNMENT * ranks if OPS[op].in_chunks else _ITEM_BYTES
        alone = op == "send_recv" and ranks == 1
        sweep[op] = [] if alone else sorted({size // grain * grain for size in sizes} - {0})
    return sweep


def _over_ranks(times: list[float], device: torch.device) -> list[float]:
    """The means over the ranks, which are the same on each."""
    totals = torch.tensor(times, dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    means: list[float] = (totals / dist.get_world_size()).tolist()
    return means


def _settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _turn(run: Callable[[], object], calls: int, device: torch.device) -> float:
    """The milliseconds of one call, among several that follow each other without a pause."""
    dist.barrier()
    _settle(device)
    began = time.perf_counter()
    for _ in range(calls):
        run()
    _settle(device)
    return 1e3 * (time.perf_counter() - began) / calls


def _measure(op: str, size: int, device: torch.device) -> dict[str, Any]:
    ranks = dist.get_world_size()
    run, output, expected = OPS[op].prepare(_Values(size // _ITEM_BYTES, dist.get_rank(), ranks, device))
    run()
    _settle(device)
    if expected is not None and not torch.equal(output, expected):
        raise RankError("the result is wrong, so it was not timed; run `sparsemesh check collectives`")
    output.zero_()  # Or else summing it in place, again and again, would overflow.
    # Whole numbers, so that no rounding can give two ranks different counts of calls.
    calls = round(_over_ranks([calls_a_turn(_turn(run, 3, device))], device)[0])
    timing = summarize(_over_ranks([_turn(run, calls, device) for _ in range(LEAST_TURNS)], device))
    algbw = size / timing["ms"] / 1e6
    return {
        "op": op,
        "size_bytes": size,
        "time_us": 1e3 * timing["ms"],
        "algbw_gb_s": algbw,
        "busbw_gb_s": algbw * OPS[op].bus_factor(ranks),
        "spread": timing["spread"],
        "calls": calls * LEAST_TURNS,
    }


def run_sweep(sweep: Mapping[str, Sequence[int]], rank: Rank) -> None:
    """A body for `run_ranks`. Rank 0 tells a row for each op and size."""
    for op, sizes in sweep.items():
        for size in sizes:
            rank.begin(f"{op} ({show_size(size)})")
            try:
                row = _measure(op, size, rank.device)
            except torch.OutOfMemoryError:
                raise RankError("out of memory; lower --max-size") from None
            if dist.get_rank() == 0:
                rank.tell(row)
