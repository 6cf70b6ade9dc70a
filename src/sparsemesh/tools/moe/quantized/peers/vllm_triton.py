"""vLLM's Triton kernels for block FP8, which also round the activations to FP8. They are tuned at each token count."""

import json
from collections.abc import Iterator
from functools import partial
from math import inf
from pathlib import Path
from statistics import median
from typing import Any

from torch import Tensor

from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.tools.bench.timing import flush_buffer, in_graph, time_calls
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.peers.vllm_layers import fused_moe_package, layers

Config = dict[str, int] | None
"""None is vLLM's own choice."""

# Up to so many rows an expert: (rows, columns, warps, stages) of the tiles to try.
_TILES = {
    12: [(16, 64, 4, 4), (16, 128, 4, 4)],
    64: [(32, 128, 4, 3), (64, 128, 4, 3)],
    inf: [(64, 128, 4, 3), (128, 128, 8, 4)],
}
_CALLS = 25


def _candidates(shipped: Path, down: QuantizedWeight, tokens: int, top_k: int) -> Iterator[Config]:
    """Its own choice, that of each table that it ships for this layer on a Hopper GPU, and two more tiles."""
    yield None
    (experts, _, inner), ending = down.shape, "dtype=fp8_w8a8,block_shape=[{},{}].json".format(*down.block)
    for path in sorted(shipped.glob(f"E={experts},N={inner},device_name=NVIDIA_H[12]00*")):
        if path.name.endswith(ending):
            table = {int(count): each for count, each in json.loads(path.read_bytes()).items() if count.isdecimal()}
            yield table[min(table, key=lambda count: abs(count - tokens))]
    rows_each = tokens * top_k / experts
    for rows, columns, warps, stages in next(tiles for most, tiles in _TILES.items() if rows_each <= most):
        tile = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": down.block[1]}
        yield tile | {
            "GROUP_SIZE_M": 16 if rows_each > 128 else 1,
            "SPLIT_K": 1,
            "num_warps": warps,
            "num_stages": stages,
        }


def load(gate_up: QuantizedWeight, down: QuantizedWeight) -> Implementation:
    """The first call at a token count tunes, so it must come before any capture."""
    from triton import OutOfResources

    kernels, package, best = layers("fused_moe.fused_moe"), fused_moe_package(), dict[int, Config]()
    options = {"w1_scale": gate_up.scales, "w2_scale": down.scales, "block_shape": list(down.block)}

    def run(config: Config, x: Tensor, indices: Tensor, weights: Tensor) -> Any:
        package.forced = config and dict(config)
        return kernels.fused_experts_impl(x, gate_up.data, down.data, weights, indices, use_fp8_w8a8=True, **options)

    def milliseconds(config: Config, *inputs: Tensor) -> float:
        try:
            work = in_graph(partial(run, config, *inputs), down.device)
        except OutOfResources:
            return inf
        return median(time_calls(work, _CALLS, flush_buffer(down.device)))

    def layer(x: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Any:
        if len(x) not in best:
            configs = _candidates(Path(kernels.__file__).with_name("configs"), down, *indices.shape)
            best[len(x)] = min(configs, key=lambda config: milliseconds(config, x, indices, weights))
        return run(best[len(x)], x, indices, weights)

    return layer
