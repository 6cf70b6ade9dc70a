"""Each rank's schedule of ring attention, with its KV blocks in place, against one call on the whole sequence."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from itertools import pairwise
from operator import truediv
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sparsemesh.tools.bench.report import OURS, PHASES, Record, verdict
from sparsemesh.tools.bench.timing import Work, in_graph, measure, time_host
from sparsemesh.tools.check.accuracy import error_norms
from sparsemesh.tools.ring.cases import RESULTS, Case, on_one_device, with_gradients
from sparsemesh.tools.ring.rehearsal import Rehearsal

WHOLE, NO_SINKS = "one device", "without sinks"
Workload = Callable[[torch.device, bool], Record]
"""It is told whether to time in CUDA graphs."""
Attention = Callable[..., Tensor]
_MOST_ULPS = 4


def documents(length: int, median: int) -> tuple[int, ...]:
    """The bounds of seeded, log-normal lengths. Two in three are within a factor of e of the median."""
    draw, bounds = random.Random(0), [0]
    while bounds[-1] < length:
        bounds.append(min(bounds[-1] + max(round(median * draw.lognormvariate(0, 1)), 1), length))
    return tuple(bounds)


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def by_varlen(bounds: Sequence[int], device: torch.device) -> Attention:
    """Causal attention within documents, by torch's variable-length op."""
    from torch.nn.attention import varlen

    starts, longest = torch.tensor(bounds, dtype=torch.int32, device=device), max(_lengths(bounds))
    attend: Any = varlen.varlen_attn
    # torch 2.11 takes grouped heads without being told.
    options = {"window_size": (-1, 0)} | ({"enable_gqa": True} if "enable_gqa" in signature(attend).parameters else {})
    # Squeezing has a view for its gradient, where indexing would charge the peer for a copy.
    return lambda *qkv: attend(*(x.squeeze(0) for x in qkv), starts, starts, longest, longest, **options).unsqueeze(0)


def _peer(bounds: Sequence[int] | None, device: torch.device) -> tuple[str, Attention]:
    """Its name, and one call on the whole sequence. A CPU takes the documents one at a time."""
    if device.type == "cuda":
        return ("varlen_attn", by_varlen(bounds, device)) if bounds else ("cuDNN", _dense)
    if bounds:
        return "the CPU's", lambda *qkv: torch.cat([*map(_dense, *(x.split(_lengths(bounds), 1) for x in qkv))], 1)
    return "the CPU's", _dense


def _lengths(bounds: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]


def _disagreement(ours: list[Tensor], theirs: list[Tensor]) -> str | None:
    """Token by token, since the early ones are far larger. A few have a gradient of zero, hence the floor."""
    for name, mine, other in zip(RESULTS, ours, theirs, strict=True):
        gaps, sizes = (torch.linalg.vector_norm(x, dim=(2, 3), dtype=torch.float32) for x in (mine - other, other))
        ulps = (gaps / (sizes + sizes.mean() / 8)).max().item() / torch.finfo(mine.dtype).eps
        if not ulps <= _MOST_ULPS:
            return f"a token's {name} is {ulps:.3g} ulps from that of one device"
    return None


def run_speed(case: Case, ranks: int, device: torch.device, graphs: bool) -> Record:
    """All ranks are timed, in turns with the peer, and the slowest counts."""
    inputs, (op, peer) = case.inputs(device), _peer(case.cu_seqlens, device)
    ring, leaves = Rehearsal(case, inputs, ranks), [each.detach().requires_grad_() for each in inputs[:3]]
    lengths = _lengths(case.cu_seqlens or (0, case.length))
    ours: Record = {"status": "ok"}
    whole: Record = {"status": "ok", "op": op}
    record = {
        "shape": {"ranks": ranks, "tokens": case.length, "documents": len(lengths), "longest": max(lengths)},
        "flops": case.heads * (case.dim + case.value_dim) * sum(n * (n + 1) for n in lengths),
        "implementations": {OURS: ours, WHOLE: whole},
    }
    if wrong := _disagreement(ring.results(), with_gradients(peer, *inputs)):
        ours |= verdict(wrong)
        return record
    passes = (
        (ring.forward, lambda: peer(*leaves)),
        (ring.forward_backward, lambda: torch.autograd.grad(peer(*leaves), leaves, inputs[3])),
    )
    for phase, (play, at_once) in zip(PHASES, passes, strict=True):
        works: dict[str, Work] = {WHOLE: at_once, **{str(rank): partial(play, rank) for rank in range(ranks)}}
        times = measure({name: in_graph(work, device) if graphs else work for name, work in works.items()}, device)
        whole[phase], by_rank = times[WHOLE], [times[str(rank)]["ms"] for rank in range(ranks)]
        slowest = by_rank.index(max(by_rank))
        host = min(time_host(partial(play, slowest), 3, device)[0])
        ours[phase] = {**times[str(slowest)], "rank": slowest, "host_ms": host, "ms_by_rank": by_rank}
    return record


def run_sinks(case: Case, ranks: int, device: torch.device, graphs: bool) -> Record:
    """One rank with sinks, against the same without. A sink so low that it takes no share must change no result."""
    inputs = (with_sinks := case._replace(sinks=True)).inputs(device)
    inputs[4].fill_(-100)
    rings = {OURS: Rehearsal(with_sinks, inputs, ranks), NO_SINKS: Rehearsal(case, inputs, ranks)}
    expected = with_gradients(_dense, *inputs[:4])
    wrong = next(filter(None, [_disagreement(ring.results(), expected) for ring in rings.values()]), None)
    found: Record = {name: verdict(wrong) for name in rings}
    for phase in () if wrong else PHASES:
        works = {name: partial(getattr(ring, phase), 0) for name, ring in rings.items()}
        times = measure({name: in_graph(work, device) if graphs else work for name, work in works.items()}, device)
        for name, timing in times.items():
            found[name][phase] = timing
    return {"shape": {"ranks": ranks, "tokens": case.length}, "implementations": found}


def error_ratios(case: Case, inputs: list[Tensor], results: list[Tensor]) -> dict[str, list[float]]:
    """Each result's error against float64, overall and in the worst row, over one device's.

    That is first torch's fused op, and then our own on one rank, which on a CPU rounds only once.
    """
    truth, ratios = on_one_device(case, inputs, torch.float64), {name: list[float]() for name in RESULTS}
    for single in (with_gradients(_dense, *inputs), Rehearsal(case, inputs, 1).forward_backward(0)):
        for name, mine, one, exact in zip(RESULTS, results, single, truth, strict=True):
            ratios[name] += map(truediv, error_norms(mine, exact), error_norms(one, exact))
    return ratios


def run_error(case: Case, ranks: int, device: torch.device, graphs: bool) -> Record:
    """Whether the error grows with the ring. Nothing is timed."""
    inputs = case.inputs(device)
    ratios = error_ratios(case, inputs, Rehearsal(case, inputs, ranks).results())
    wrong = ", ".join(name for name, each in ratios.items() if not all(ratio <= 2 for ratio in each))
    ours = verdict(wrong and f"the error of {wrong} is over twice that of one device")
    return {"shape": {"ranks": ranks, "tokens": case.length}, "ratios": ratios, "implementations": {OURS: ours}}


def _workloads(layer: Case, ranks: int, medians: dict[str, int], error: Case, long_ring: int) -> dict[str, Workload]:
    packed = {name: layer._replace(cu_seqlens=documents(layer.length, median)) for name, median in medians.items()}
    speeds: dict[str, Workload] = {
        name: partial(run_speed, case, ranks) for name, case in {"causal": layer, **packed}.items()
    }
    return speeds | {"sinks": partial(run_sinks, layer, ranks), "error": partial(run_error, error, long_ring)}


LAYER = Case(8 * 8192, heads=64, kv_heads=8, dim=128, value_dim=128)
"""The attention of Llama-3.1-70B."""
_MEDIANS = {"packed-1k": 1024, "packed-4k": 4096, "packed-16k": 16384}
WORKLOADS = _workloads(LAYER, 8, _MEDIANS, LAYER._replace(length=32 * 256), 32)

_SMALL = Case(96, dim=16, value_dim=16, dtype=torch.float16)
TINY = {f"tiny-{name}": each for name, each in _workloads(_SMALL, 2, {"packed": 16}, _SMALL, 4).items()}
"""The same at sizes for a CPU, to try the benchmark itself."""
