"""One MoE workload: check every implementation against float64, then time them side by side."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from operator import truediv

import torch

from sparsemesh.moe import reference
from sparsemesh.moe.api import fused_moe
from sparsemesh.tools.bench.report import OURS, PHASES, Record, failure
from sparsemesh.tools.bench.timing import Work, captured, measure
from sparsemesh.tools.check.accuracy import error_norms
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.machine import version_of
from sparsemesh.tools.moe.cases import Case
from sparsemesh.tools.moe.peers import PEERS, Implementation, bmm_limit
from sparsemesh.tools.moe.workloads import Workload

LIMIT = "bmm"
# The most error that is still right, as a multiple of plain PyTorch's. A peer only has to compute the same function.
OUR_BOUND, PEER_BOUND = 2, 10


def step(case: Case, layer: Implementation, phase: str, learning: bool = True) -> Tensors:
    """The results of one of `PHASES`. While `learning`, forward keeps what backward would need."""
    if phase == "forward_backward":
        return case.run(layer)
    with torch.set_grad_enabled(learning):
        return {"out": case.call(layer, case.leaves(frozen=() if learning else case.tensors)).detach()}


def error_meter(
    case: Case, run: Callable[[Case, Implementation], Tensors]
) -> Callable[[Case, Implementation], dict[str, list[float]]]:
    """Measures a layer's errors as multiples of plain PyTorch's: for each result, whole and in the worst row.

    The meter takes any case that has this one's values.
    """
    truths = run(case.double(), reference.fused_moe)

    def errors(given: Case, layer: Implementation) -> dict[str, tuple[float, float]]:
        return {name: error_norms(result, truths[name]) for name, result in run(given, layer).items()}

    plain = errors(case, reference.fused_moe)
    return lambda *given: {name: list(map(truediv, found, plain[name])) for name, found in errors(*given).items()}


def judged(ratios: dict[str, list[float]], bound: float) -> Record:
    """The start of an implementation's record, from what the meter found."""
    right = all(ratio <= bound for pair in ratios.values() for ratio in pair)
    return {"status": "ok" if right else "wrong", "error_ratios": ratios}


def _check(
    case: Case, learning: bool, peers: Sequence[str], narrow: bool, note: Callable[[str], None]
) -> tuple[dict[str, Implementation], dict[str, Record]]:
    """The implementations that run and are right, and a record for each that was asked for."""
    meter = error_meter(case, partial(step, phase="forward_backward" if learning else "forward", learning=learning))
    layers: dict[str, Implementation] = {}
    records: dict[str, Record] = {}
    for name in (OURS, *peers):
        note(f"checking {name}")
        if name != OURS and version_of(PEERS[name].package) is None:
            records[name] = {"status": "absent"}
            continue
        try:
            layer = fused_moe if name == OURS else PEERS[name].load(narrow)
            ratios = meter(case, layer)
        except Exception as error:
            if name == OURS:
                raise
            records[name] = failure(error)
            continue
        records[name] = judged(ratios, OUR_BOUND if name == OURS else PEER_BOUND)
        if records[name]["status"] == "ok":
            layers[name] = layer
    return layers, records


def run_workload(
    workload: Workload,
    device: torch.device,
    *,
    peers: Sequence[str],
    narrow: bool,
    graphs: bool,
    note: Callable[[str], None],
) -> Record:
    """Benchmark one workload. `note` hears what is going on. Whatever is wrong is recorded, and not timed."""
    case, learning = workload.case(device), workload.backward
    layers, records = _check(case, learning, peers, narrow, note)
    records[LIMIT] = {"status": "ok"}
    if learning:
        for name, layer in layers.items():
            records[name]["kept_bytes"] = case.kept_bytes(layer)

    for phase in PHASES if learning else ["forward"]:
        note(f"timing {phase.replace('_', '+')}")
        variants: dict[str, Work] = {
            name: partial(step, case, layer, phase, learning) for name, layer in layers.items()
        }
        variants[LIMIT] = bmm_limit(case, backward=phase == "forward_backward")
        for name in variants:
            records[name]["graph"] = graphs and (name not in PEERS or PEERS[name].capturable)
        # `variants` stays alive: a graph does not hold on to the tensors that it reads.
        timed = {name: captured(work) if records[name]["graph"] else work for name, work in variants.items()}
        for name, timing in measure(timed, device).items():
            records[name][phase] = timing
        del timed, variants
    return {"shape": asdict(workload), "implementations": records}
