"""LoRA on one frozen layer: check every implementation against float64, then time them side by side."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from sparsemesh.moe.api import fused_moe
from sparsemesh.tools.bench.report import OURS, Record, failure
from sparsemesh.tools.bench.timing import Work, captured, measure
from sparsemesh.tools.moe.bench import OUR_BOUND, PEER_BOUND, error_meter, judged
from sparsemesh.tools.moe.cases import FACTORS, MATRICES, Case
from sparsemesh.tools.moe.lora.peers import PEERS, Peer, merged
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.workloads import Workload

FROZEN, CONTIGUOUS, MERGED = "no LoRA", "bf16 factors", "merged"
OWN = (FROZEN, OURS, CONTIGUOUS)
"""Those that are held to the accuracy rule."""


def _stored_as(factor: Tensor, order: tuple[int, int, int]) -> Tensor:
    """The same values and shape, with the dimensions in that order in memory."""
    return factor.permute(order).contiguous().movedim((0, 1, 2), order)


def _as_liked(case: Case, peer: Peer) -> Case:
    orders = {name: peer.a_order if name.endswith("a") else peer.b_order for name in FACTORS}
    factors = {name: _stored_as(case.tensors[name], order) for name, order in orders.items()}
    return replace(case, tensors=case.tensors | factors)


def _cases(workload: Workload, rank: int, device: torch.device) -> tuple[Case, Case, Case]:
    """The layer without factors, with PEFT's, and with contiguous ones in its own dtype. They share the rest."""
    as_peft = workload.case(device, rank)
    base = {name: tensor for name, tensor in as_peft.tensors.items() if name not in FACTORS}
    narrowed = {name: as_peft.tensors[name].to(workload.layer.dtype).contiguous() for name in FACTORS}
    return replace(as_peft, tensors=base), as_peft, replace(as_peft, tensors=base | narrowed)


def run_workload(
    workload: Workload,
    rank: int,
    device: torch.device,
    *,
    peers: Sequence[str],
    narrow: bool,
    graphs: bool,
    note: Callable[[str], None],
) -> Record:
    """Benchmark forward+backward with frozen matrices. Whatever is wrong is recorded, and not timed."""
    frozen, as_peft, contiguous = _cases(workload, rank, device)
    records: dict[str, Record] = {}
    variants: dict[str, Work] = {}

    def run(case: Case, layer: Implementation) -> dict[str, Tensor]:
        return case.run(layer, MATRICES)

    def enter(name: str, case: Case, layer: Implementation, meter: Callable[[Case, Implementation], Record]) -> None:
        note(f"checking {name}")
        record = judged(meter(case, layer), OUR_BOUND if name in OWN else PEER_BOUND)
        if record["status"] == "ok":
            # A capture that fails leaves the stream unusable, and neither peer promises that it can be captured.
            record |= {"kept_bytes": case.kept_bytes(layer, MATRICES), "graph": graphs and name not in PEERS}
            variants[name] = partial(run, case, layer)
        records[name] = record

    enter(FROZEN, frozen, fused_moe, error_meter(frozen, run))
    peft_meter, meter = error_meter(as_peft, run), error_meter(contiguous, run)
    enter(OURS, as_peft, fused_moe, peft_meter)
    enter(CONTIGUOUS, contiguous, fused_moe, meter)
    enter(MERGED, as_peft, merged, peft_meter)
    for name in peers:
        records[name] = {"status": "absent"}
        try:
            if (peer := PEERS[name]).is_installed:
                layer = peer.load(frozen.tensors["gate_up"], frozen.tensors["down"], narrow)
                enter(name, _as_liked(contiguous, peer), layer, meter)
        except Exception as error:
            records[name] = failure(error)
    del peft_meter, meter

    note("timing forward+backward")
    # `variants` stays alive: a graph does not hold on to the tensors that it reads.
    timed = {name: captured(work) if records[name]["graph"] else work for name, work in variants.items()}
    for name, timing in measure(timed, device).items():
        records[name]["forward_backward"] = timing
    return {"shape": asdict(workload) | {"rank": rank}, "implementations": records}
