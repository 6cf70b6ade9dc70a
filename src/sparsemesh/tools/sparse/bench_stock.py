"""One attention layer against stock transformers at the longest length that stock fits, and ours alone far beyond."""

import gc
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.tools.bench.report import OURS, Record, verdict
from sparsemesh.tools.bench.timing import Work, measure, with_peak
from sparsemesh.tools.sparse import bench_layer
from sparsemesh.tools.sparse.bench_families import family_works
from sparsemesh.tools.sparse.bench_layer import STOCK

# The first queries attend to all that they see, so only rounding differs. Later ones also break near ties differently,
# and with random weights each swapped key counts in full. An unrelated selection is off by about 1.
_MOST_GAPS = {"first": 0.03, "last": 0.1}


class Race(NamedTuple):
    """The lengths to try."""

    top_k: int
    """The layer's."""
    step: int
    """Stock's length is a multiple of it."""
    longest: int
    """Ours runs this, and stock is tried on no more."""
    backward: bool = False
    tiny: bool = False
    model: str | None = None
    """One of `LAYER_MODELS`, in the place of DeepSeek-V3.2."""


def longest_fitting(fits: Callable[[int], bool], step: int, most: int) -> int:
    """The largest multiple of `step` up to `most` that fits, or 0. It doubles, and then halves the gap."""
    good, bad = 0, most // step + 1
    while bad - good > 1:
        trying = min(max(2 * good, 1), (good + bad) // 2)
        good, bad = (trying, bad) if fits(trying * step) else (good, trying)
    return good * step


def _unless_full(work: Callable[[], Any]) -> Any:
    """None if memory runs out. An earlier failure's tensors may live in cycles, so they are collected first."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
    try:
        return work()
    except torch.OutOfMemoryError:
        return None


def _on_host(work: Work, device: torch.device) -> tuple[Tensor, int | None]:
    """The output, on the CPU so that it is no part of the next peak, which includes the weights and the input."""
    out, peak = with_peak(work, device)
    assert isinstance(out, Tensor)
    return out.cpu(), peak


def _against_stock(works: Mapping[str, Work], top_k: int, device: torch.device) -> Record:
    (ours, our_peak), (stock, stock_peak) = (_on_host(works[name], device) for name in (OURS, STOCK))
    gaps = {
        name: ((ours[:, rows].float() - stock[:, rows].float()).norm() / stock[:, rows].float().norm()).item()
        for name, rows in {"first": slice(top_k), "last": slice(-top_k, None)}.items()
    }
    far = (f"the {name} queries are {gap:.2g} off stock's" for name, gap in gaps.items() if not gap <= _MOST_GAPS[name])
    records: Record = {
        OURS: verdict(next(far, None)) | {"gaps": gaps, "peak_bytes": our_peak},
        STOCK: {"status": "ok", "peak_bytes": stock_peak},
    }
    if records[OURS]["status"] == "ok":
        for name, timing in measure(works, device).items():
            records[name]["time"] = timing
    return records


def _alone(work: Work, device: torch.device) -> Record:
    out, peak = _on_host(work, device)
    if not out.isfinite().all():
        return verdict("the output at the longest length is not finite")
    return verdict(None) | {"peak_bytes": peak, "time": measure({OURS: work}, device)[OURS]}


def run_layer(race: Race, device: torch.device) -> Record:
    """Without a graph, as transformers runs it."""
    works = partial(family_works, race.model) if race.model else bench_layer.layer_works
    make = partial(works, device=device, backward=race.backward, tiny=race.tiny)

    def fits(tokens: int) -> bool:
        return _unless_full(lambda: make(tokens)[STOCK]()) is not None

    def both(tokens: int) -> Record:
        return _against_stock(make(tokens), race.top_k, device)

    # Timing needs a little more memory than one call does.
    for tokens in range(longest_fitting(fits, race.step, race.longest), 0, -race.step):
        if records := _unless_full(partial(both, tokens)):
            break
    else:
        raise torch.OutOfMemoryError(f"stock does not fit at {race.step} tokens")
    alone = _unless_full(lambda: _alone(make(race.longest)[OURS], device)) or {"status": "out of memory"}
    if alone["status"] == "wrong":
        records[OURS] |= alone
    return {"shape": {"tokens": tokens}, "implementations": records, "longest": {"tokens": race.longest} | alone}
