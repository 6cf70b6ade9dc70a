"""vLLM's Triton kernels, tuned at each token count. In block FP8 they also round the activations to FP8."""

import json
from collections.abc import Iterator
from functools import partial
from math import inf
from pathlib import Path
from statistics import median
from typing import Any

from torch import Tensor

from sparsemesh.moe.quantized.weight import Matrix, QuantizedWeight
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
_WIDE_TILES = [(128, 128, 8, 4), (128, 256, 8, 4)]
"""In bfloat16 these take the place of the last, and are half as deep."""
_CALLS = 25


def _tiles(rows_each: float, is_fp8: bool) -> tuple[list[tuple[int, int, int, int]], int]:
    """With their depth."""
    most = min(most for most in _TILES if rows_each <= most)
    return (_WIDE_TILES, 64) if most == inf and not is_fp8 else (_TILES[most], 128)


def _candidates(shipped: Path, down: Matrix, tokens: int, top_k: int) -> Iterator[Config]:
    """Its own choice, that of each table that it ships for this layer on a Hopper GPU, and two more tiles."""
    yield None
    (experts, _, inner), block = down.shape, down.block if isinstance(down, QuantizedWeight) else None
    kind = "dtype=fp8_w8a8,block_shape=[{},{}]".format(*block) if block else ""
    for path in sorted(shipped.glob(f"E={experts},N={inner},device_name=NVIDIA_H[12]00*.json")):
        if "".join(path.stem.split(",", 3)[3:]) == kind:
            table = {int(count): each for count, each in json.loads(path.read_bytes()).items() if count.isdecimal()}
            yield table[min(table, key=lambda count: abs(count - tokens))]
    tiles, depth = _tiles(rows_each := tokens * top_k / experts, bool(block))
    for rows, columns, warps, stages in tiles:
        tile = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": block[1] if block else depth}
        yield tile | {
            "GROUP_SIZE_M": 16 if rows_each > 128 else 1,
            "SPLIT_K": 1,
            "num_warps": warps,
            "num_stages": stages,
        }


def load(gate_up: Any, down: Any) -> Implementation:
    """The first call at a token count tunes, so it must come before any capture."""
    from triton import OutOfResources

    kernels, package, best = layers("fused_moe.fused_moe"), fused_moe_package(), dict[int, Config]()
    options: dict[str, Any] = {}
    if isinstance(down, QuantizedWeight):
        options = {"w1_scale": gate_up.scales, "w2_scale": down.scales, "block_shape": list(down.block)}
        options["use_fp8_w8a8"] = True

    def run(config: Config, x: Tensor, indices: Tensor, weights: Tensor) -> Any:
        package.forced = config and dict(config)
        return kernels.fused_experts_impl(x, gate_up.data, down.data, weights, indices, **options)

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
