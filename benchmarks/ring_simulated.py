"""Ring attention on the simulator: `python benchmarks/ring_simulated.py FILE`. It takes about a quarter of an hour.

The times are predicted, on shapes alone. The error is measured, with values, on this machine's CPU.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import typer

import sparsemesh
from sparsemesh.ring.plan import SequencePlan
from sparsemesh.sim import Result, load_topology
from sparsemesh.sim.compute.roofline import ATTENTION_BACKWARD
from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.ring.bench import LAYER, error_ratios
from sparsemesh.tools.ring.cases import Case, on_the_ring

HIDING = ("h100-2x8", 16, 8192)
SCALING = [("h100-16x8", ranks, 8192) for ranks in (8, 16, 32, 64, 128)] + [("h100-16x8", 32, n) for n in (4096, 2048)]


def layer(case: Case) -> tuple[float, float]:
    """When this rank's forward ends, and when its backward does."""
    plan, began = SequencePlan(case.length), time.perf_counter()
    shard = partial(torch.empty, 1, plan.sizes[dist.get_rank()], dtype=case.dtype, device="cuda")
    q, k, v = (shard(heads, case.dim, requires_grad=True) for heads in (case.heads, case.kv_heads, case.kv_heads))
    out = sparsemesh.ring_attention(q, k, v, plan, causal=True)
    middle = time.perf_counter()
    out.backward(torch.empty_like(out))
    return middle - began, time.perf_counter() - began


def hidden_shares(result: Result) -> dict[str, float]:
    """For each pass, the least share of a rank's communication that has compute beside it."""
    shares = {}
    for name, is_forward in (("forward", True), ("backward", False)):
        ops = [op for op in result.op_log if (op.start < result.returns[op.rank][0]) == is_forward]
        shares[name] = min(1 - each.exposed / each.communication for each in replace(result, op_log=ops).overlap)
    return shares


def predicted(topology: str, ranks: int, shard: int) -> Record:
    """The ideal is the whole sequence's arithmetic at the rate of the device's attention, divided among the ranks."""
    case = LAYER._replace(length=ranks * shard)
    result = sparsemesh.simulate(partial(layer, case), topology, ranks=ranks, values=False)
    flops = case.heads * (case.dim + case.value_dim) * case.length * (case.length + 1)
    ideal = flops / ranks / load_topology(topology).device.attention
    forward, both = (max(times) for times in zip(*result.returns, strict=True))
    return {
        "topology": topology,
        "ranks": ranks,
        "tokens": case.length,
        "ms": {"forward": 1e3 * forward, "forward_backward": 1e3 * both},
        "efficiency": {"forward": ideal / forward, "forward_backward": ideal * (1 + ATTENTION_BACKWARD) / both},
        "hidden": hidden_shares(result),
        "peak_bytes": max(result.peak_memory),
    }


def error(ranks: int, shard: int) -> Record:
    """Every rank makes its shard of the same inputs."""
    case = LAYER._replace(length=ranks * shard)
    inputs = case.inputs(torch.device("cpu"))

    def program() -> list[torch.Tensor] | None:
        results = on_the_ring(case, inputs, case.plan())
        return None if dist.get_rank() else results

    results = sparsemesh.simulate(program, "h100-4x8", ranks=ranks).returns[0]
    return {"shape": {"ranks": ranks, "tokens": case.length}, "ratios": error_ratios(case, inputs, results)}


def main(output: Path) -> None:
    """Write the result to `output`, as it comes in."""
    result = new_result("ring-simulated", torch.device("cpu"), output)
    result |= {"error": error(32, 64), "hiding": predicted(*HIDING), "scaling": []}
    for each in SCALING:
        result["scaling"].append(predicted(*each))
        save(result, output)


if __name__ == "__main__":
    typer.run(main)
