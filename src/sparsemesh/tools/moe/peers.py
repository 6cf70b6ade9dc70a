"""The other implementations of the layer, each behind `fused_moe`'s positional arguments."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.tools.bench.timing import Work
from sparsemesh.tools.moe.cases import Case

Implementation = Callable[..., Tensor]


def grouped_mm(x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The method of transformers' default: sort, gather, two grouped GEMMs, unsort, sum."""
    tokens, top_k = indices.shape
    ordered, slots = indices.flatten().sort()
    ends = torch.searchsorted(ordered, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[slots // top_k], gate_up.mT, offs=ends).chunk(2, dim=1)
    results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends) * weights.flatten()[slots, None]
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    return results[rows].view(tokens, top_k, -1).sum(1)


def _compiled(narrow: bool) -> Implementation:
    torch.compiler.reset()  # Each workload gets code for its own shapes, however many came before.
    return torch.compile(grouped_mm, fullgraph=True, dynamic=False)


# (tile rows, tile columns, ping-pong)
SONIC_TILES = [(128, 192, True), (128, 128, True), (128, 256, False), (256, 128, False), (256, 192, False)]


def _keep_configs(kernel: Any, **allowed: tuple[int, ...]) -> None:
    """Cut a Triton autotuner's candidates to those with the allowed settings."""
    kernel.configs = [c for c in kernel.configs if all(c.all_kwargs()[name] in allowed[name] for name in allowed)]


@cache
def _sonic(narrow: bool) -> Implementation:
    if narrow:
        os.environ["QUACK_COMPILE_WORKERS"] = "1"
        menu: Any = import_module("quack.gemm_config")
        whole = menu.get_all_configs
        menu.get_all_configs = lambda *args, **kwargs: [
            c
            for c in whole(*args, **kwargs)
            if c.cluster_m == 2 and not c.swap_ab and (c.tile_m, c.tile_n, c.pingpong) in SONIC_TILES
        ]
        summing = import_module("sonicmoe.functional.reduction_over_k_gather").token_gather_sum_kernel
        _keep_configs(summing, BLOCK_H=(1024,), BLOCK_K=(1, 2), num_warps=(4,))
    sonic = import_module("sonicmoe.functional")

    def layer(x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """Its fixed-K path, entered after the router."""
        (tokens, top_k), experts = indices.shape, len(down)
        sizes = (experts, experts + 1, *[tokens * top_k] * 3)
        counts, offsets, *maps = (x.new_empty(size, dtype=torch.int32) for size in sizes)
        sonic.TC_topk_router_metadata_triton(indices.int(), experts, counts, offsets, *maps)
        shared = (top_k, *maps, None, False, sonic.ActivationType.SWIGLU)
        inference = not torch.is_grad_enabled()
        hidden, pre = sonic._UpProjection.apply(
            x, gate_up.permute(1, 2, 0), None, offsets, tokens * top_k, *shared, inference, True
        )
        out: Tensor = sonic._DownProjection.apply(
            hidden, pre, down.permute(1, 2, 0), None, weights.float(), offsets, tokens, *shared
        )
        return out

    return layer


@cache
def _liger(narrow: bool) -> Implementation:
    if narrow:
        kernels = import_module("liger_kernel.ops.fused_moe_kernels")
        for name in ("fused_up_proj_swiglu", "fused_down_proj", "moe_bwd_down_proj", "moe_bwd_dX_expanded"):
            _keep_configs(getattr(kernels, f"_{name}_kernel"), BLOCK_N=(128,), BLOCK_K=(64,), num_stages=(3, 4))
        for name in ("moe_bwd_dW1", "moe_bwd_dW2"):
            _keep_configs(getattr(kernels, f"_{name}_kernel"), BLOCK_N=(128,), BLOCK_K=(32,))
        _keep_configs(kernels._token_gather_weighted_sum_kernel, BLOCK_H=(512,), BLOCK_K=(1, 2, 4, 8), num_warps=(4,))
    function = import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return lambda x, indices, weights, gate_up, down: function.apply(x, gate_up, down, indices.int(), weights)


class Peer(NamedTuple):
    """How to get hold of a peer."""

    load: Callable[[bool], Implementation]
    """Takes whether to cut the peer's own tuning to a few configs."""
    package: str = "torch"
    capturable: bool = True


PEERS = {
    "grouped_mm": Peer(lambda narrow: grouped_mm),
    "compiled": Peer(_compiled),
    "sonicmoe": Peer(_sonic, "sonic-moe"),
    "liger": Peer(_liger, "liger-kernel", capturable=False),  # It reads its tile count back to the host.
}


def bmm_limit(case: Case, backward: bool) -> Work:
    """Only the GEMMs, perfectly balanced: no routing, gather, activation or combine."""
    gate_up, down = case.tensors["gate_up"], case.tensors["down"]
    experts, width, inner = down.shape
    rows = max(case.indices.numel() // experts, 1)
    x, pre, hidden = (down.new_empty(experts, rows, size).normal_() for size in (width, 2 * inner, inner))
    gemms = [(x, gate_up.mT), (hidden, down.mT)]
    if backward:
        gemms += [(x, down), (x.mT, hidden), (pre, gate_up), (pre.mT, x)]
    return lambda: [torch.bmm(left, right) for left, right in gemms]
