"""Expert parallelism on collectives, as the simulator predicts it from shapes alone."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.parallel.api import ExpertParallel
from sparsemesh.sim import Result, simulate
from sparsemesh.sim.result import overlap_of
from sparsemesh.tools.moe.workloads import Workload


def _program(workload: Workload, waves: int | None) -> dict[str, Any]:
    parallel = ExpertParallel(workload.experts, waves=waves)
    tokens, width, inner = workload.tokens, workload.model_width, workload.expert_width
    leaf = partial(torch.empty, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x, weights, upstream = leaf(tokens, width), leaf(tokens, workload.top_k), leaf(tokens, width).detach()
    indices = leaf(tokens, workload.experts).topk(workload.top_k).indices
    local_experts = len(parallel.local_experts)
    owners = (indices // local_experts).sort().values
    is_dispatched = (owners.diff(prepend=owners[:, :1] - 1) != 0) & (owners != parallel.rank)

    def forward(layer: Callable[..., torch.Tensor], experts: int) -> tuple[torch.Tensor, int, list[float]]:
        matrices = leaf(experts, 2 * inner, width), leaf(experts, width, inner)
        dist.barrier()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        out = layer(x, indices, weights, *matrices)
        return out, torch.cuda.memory_allocated() - before - out.nbytes, [began, time.perf_counter()]

    found = {"dispatched": int(is_dispatched.sum()), "kept_alone": forward(fused_moe, workload.experts)[1]}
    out, kept, (began, ended) = forward(parallel, local_experts)
    dist.barrier()
    resumed = time.perf_counter()
    out.backward(upstream)
    return found | {"kept": kept, "forward": (began, ended), "backward": (resumed, time.perf_counter())}


def _pass(result: Result, name: str, flops: float, row_bytes: int) -> dict[str, float]:
    """The slowest rank's time, the worst rank's overlap, and all ranks' bytes."""
    spans, sent, hidden = [found[name] for found in result.returns], 0, []
    for rank, (began, ended) in enumerate(spans):
        ops = [op for op in result.op_log if op.rank == rank and began <= (op.start + op.end) / 2 <= ended]
        sent += sum(op.bytes for op in ops if op.kind == "communication")
        overlap = overlap_of(ops)
        hidden.append(1 - overlap.exposed / overlap.communication)
    seconds = max(ended - began for began, ended in spans)
    least = 2 * row_bytes * sum(found["dispatched"] for found in result.returns)
    return {
        "ms": 1e3 * seconds,
        "tflops": flops / seconds / 1e12,
        "hidden": min(hidden),
        "sent_bytes": sent,
        "least_bytes": least,
    }


def predict(workload: Workload, topology: str, ranks: int | None = None, waves: int | None = None) -> dict[str, Any]:
    """Each rank has the workload's tokens, evenly routed. `least_bytes` sends each dispatched token once each way."""
    result = simulate(partial(_program, workload, waves), topology, ranks=ranks, values=False)
    flops = 6 * workload.tokens * workload.top_k * workload.model_width * workload.expert_width
    return {
        "topology": result.topology.name,
        "ranks": len(result.returns),
        "kept_bytes": max(found["kept"] for found in result.returns),
        "kept_bytes_alone": result.returns[0]["kept_alone"],
        "forward": _pass(result, "forward", flops, 2 * workload.model_width),
        "backward": _pass(result, "backward", 2 * flops, 2 * workload.model_width),
    }
