"""A rank program for the ring's tests on a GPU. A rank's process has to be able to import it."""

import pytest
import torch
import torch.distributed as dist

from sparsemesh import SequencePlan, ring_attention
from sparsemesh.ring.backends import fused
from sparsemesh.tools.bench.timing import captured

LENGTH = 1024


def in_a_graph(rank):
    """Crossed backwards, and a graph that replays after the cache of documents has turned over."""
    torch.manual_seed(0)
    x = torch.randn(1, LENGTH, 2, 64, device=rank.device, dtype=torch.bfloat16)
    plan, results = SequencePlan(LENGTH, cu_seqlens=[0, 10, 30, 100, 300, 700, LENGTH]), []

    def step():
        own = plan.shard(x, 1).requires_grad_()
        out = plan.unshard(ring_attention(own, own, own, plan, causal=True), 1)
        results[:] = out.detach(), *torch.autograd.grad(out, own, x)

    rank.begin("a first call in a graph")
    with pytest.raises(RuntimeError, match="run it once before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()
    if dist.get_world_size() > 1:
        rank.begin("crossed backwards")
        own = plan.shard(x, 1).requires_grad_()
        outs = [ring_attention(own, own, own, plan, causal=True) for _ in range(2)]
        with pytest.raises(RuntimeError, match="the same forwards and backwards"):
            outs[dist.get_rank()].sum().backward()

    rank.begin("a replay")
    step()
    expected, replay = results.copy(), captured(step)
    for edge in range(1, 400):  # As many documents, so that they would take the memory of the graph's.
        fused._documents((0, *range(edge, edge + 5), LENGTH), 1, x.device)
    replay()
    torch.cuda.synchronize()
    del replay  # NCCL cannot close while a graph holds its collectives.
    rank.tell([float((found - wanted).norm() / wanted.norm()) for found, wanted in zip(results, expected, strict=True)])
