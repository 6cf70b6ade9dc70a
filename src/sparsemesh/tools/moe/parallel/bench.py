"""Expert parallelism, measured: on real ranks, and on ranks that share one GPU. Each is checked before it is timed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sparsemesh.core.groups import process_group
from sparsemesh.core.launch import Rank, RankError
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.parallel.api import ExpertParallel
from sparsemesh.moe.parallel.symmetric.memory import why_unmappable
from sparsemesh.tools.bench.report import PHASES
from sparsemesh.tools.bench.timing import (
    LEAST_TURNS,
    Timing,
    Work,
    calls_a_turn,
    captured,
    flush_buffer,
    summarize,
    take_turns,
    time_calls,
)
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.moe.bench import step
from sparsemesh.tools.moe.cases import Case, Layer
from sparsemesh.tools.moe.parallel.shared_gpu import SharedGPU
from sparsemesh.tools.moe.parallel.spread import Scenario, Spread
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.workloads import Workload

ALONE = "fused_moe"
# Both sides round to bfloat16 a few times, which parts them by about 0.4%. One wrong row in 8192 adds 1.5%.
_MOST_APART = 0.01
_MOST_CALLS_A_TURN = 100
_TURNS_ON_A_GPU = 40
"""At its power limit a GPU's clock swings by a quarter, more slowly than a turn lasts."""


def even_spread(workload: Workload, ranks: int, device: torch.device) -> tuple[Layer, Spread]:
    """With even routing."""
    layer = replace(workload.layer, experts=workload.experts // ranks)
    return layer, Scenario(layer, workload.tokens, skew=0).spread(ranks, device)


def _alone(spread: Spread, rank: int) -> Case:
    """One rank's tokens, with all the experts."""
    local = spread.share(rank)
    return replace(local, tensors=spread.whole.tensors | {name: local.tensors[name] for name in ("x", "weights")})


def wrongness(found: Tensors, expected: Tensors) -> str | None:
    """The first result that is too far from one device's, in words."""
    for name, values in expected.items():
        apart = float((found[name].float() - values.float()).norm() / values.float().norm())
        if not apart <= _MOST_APART:
            return f"{name} is {apart:.2%} away from one device's"
    return None


def _slowest(values: list[float], device: torch.device) -> list[float]:
    found = torch.tensor(values, device=device)
    if dist.is_initialized():
        dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()


def _measure_together(variants: Mapping[str, Work], device: torch.device) -> dict[str, Timing]:
    """`measure`, with the same calls on every rank. A call takes as long as on its slowest."""
    flush = flush_buffer(device)
    once = {name: min(_slowest(time_calls(work, 2, flush), device)) for name, work in variants.items()}

    def turn(name: str) -> list[float]:
        variants[name]()  # Untimed: it brings the ranks into step, and lets the host get ahead.
        return _slowest(time_calls(variants[name], calls_a_turn(once[name], _MOST_CALLS_A_TURN), flush), device)

    rounds = _TURNS_ON_A_GPU if device.type == "cuda" else LEAST_TURNS
    samples = take_turns({name: partial(turn, name) for name in variants}, rounds)
    return {name: summarize(times) for name, times in samples.items()}


def _time_layers(cases: Mapping[str, tuple[Case, Implementation]], graphs: bool, rank: Rank) -> dict[str, Any]:
    records: dict[str, Any] = {name: {"kept_bytes": case.kept_bytes(layer)} for name, (case, layer) in cases.items()}
    for phase in PHASES:
        rank.begin(f"timing {phase}")
        steps: dict[str, Work] = {name: partial(step, *case, phase) for name, case in cases.items()}
        timed = {name: captured(work) for name, work in steps.items()} if graphs else steps
        for name, timing in _measure_together(timed, rank.device).items():
            records[name][phase] = timing
    return records


def on_ranks(workload: Workload, waves: int | None, seconds: float, rank: Rank) -> None:
    """A rank's body: each transport, beside `fused_moe` on one rank's tokens. Rank 0 tells the records."""
    rank.begin("making the problem")
    ranks, own, device = dist.get_world_size(), dist.get_rank(), rank.device
    spread = even_spread(workload, ranks, device)[1]
    expected, local = spread.cut(spread.whole.run(), own), spread.share(own)
    make = partial(ExpertParallel, workload.experts, max_tokens=workload.tokens, timeout=seconds / 2, waves=waves)
    absence = why_unmappable(process_group(None))
    layers = {name: make(transport=name) for name in ("collectives", *([] if absence else ["symmetric"]))}
    for name, layer in layers.items():
        rank.begin(f"checking {name}")
        found = local.run(layer)
        layer.check()
        if finding := wrongness(found, expected):
            raise RankError(f"on {name}, {finding}")

    cases: dict[str, tuple[Case, Implementation]] = {ALONE: (_alone(spread, own), fused_moe)}
    cases |= {name: (local, layer) for name, layer in layers.items()}
    # Apart, since a GPU that has waited for its host runs the next turn at higher clocks.
    capturable = {name: case for name, case in cases.items() if name != "collectives"}
    records = {"in graphs": _time_layers(capturable, True, rank)} if device.type == "cuda" else {}
    records["eagerly"] = _time_layers(cases, False, rank)
    for layer in layers.values():
        layer.check()
    if own == 0:
        rank.tell({"on_ranks": records, "no_symmetric_memory": absence})


def _graphs(gpu: SharedGPU, work: Callable[[int], None]) -> Work:
    """A graph for each rank: the branches of a single one need not run side by side."""
    graphs = [torch.cuda.CUDAGraph() for _ in gpu.streams]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=gpu.streams[rank]):
            work(rank)
    return lambda: gpu.each(lambda rank: graphs[rank].replay())


def on_shared_gpu(
    workload: Workload, ranks: int, waves: int | None, in_turns: bool, device: torch.device
) -> dict[str, Any]:
    """For a worker: all ranks as streams, beside `fused_moe` on all their tokens. Forward and backward, in graphs."""
    layer, spread = even_spread(workload, ranks, device)
    gpu, cases = SharedGPU(ranks, layer, workload.tokens, device, waves=waves), list(map(spread.share, range(ranks)))
    if in_turns:
        gpu.take_turns()
    expected, alone, found = spread.whole.run(), captured(spread.whole.run), dict[int, Tensors]()

    def play(rank: int) -> None:
        found[rank] = cases[rank].run(gpu.layer(rank))

    gpu.rehearse(lambda: gpu.each(play))
    together = _graphs(gpu, play)
    gpu.rehearse(together)  # It leaves NaN in `found`.
    together()
    gpu.check()
    if finding := next(filter(None, (wrongness(found[n], spread.cut(expected, n)) for n in range(ranks))), None):
        raise RuntimeError(finding)
    timings = _measure_together({ALONE: alone, "symmetric": together}, device)
    gpu.check()
    waves = gpu.transports[0].capacity(layer.top_k, layer.experts).chunks
    return {"ranks": ranks, "waves": waves, "in_turns": in_turns, **timings}
