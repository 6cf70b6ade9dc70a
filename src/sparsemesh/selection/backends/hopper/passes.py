"""Launching the kernel of select_rows.cu."""

from pathlib import Path

import torch
from torch import Tensor

from sparsemesh.hopper import launch
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View, view
from sparsemesh.selection.configs import SelectConfig
from sparsemesh.selection.problem import Request

KERNEL = Path(__file__).with_name("select_rows.cu")
_HISTOGRAM_BYTES, _NOTE_BYTES = 9 * 1024, 1024
"""Shared memory for each round, and for what the warps tell each other. Their lists come on top."""


def _integers(numbers: View | int) -> tuple[int, ...]:
    """The words of an `Integers`, from `[S, T]`, `[S]` or one number."""
    if isinstance(numbers, int):
        return 0, 0, 0, 0, numbers
    return numbers.address, numbers.dtype == torch.int64, *(*numbers.strides, 0)[:2], 0


def _plan(
    scores: View, out: View, lengths: View | None, first_pos: View | int | None, k: int, pool: int, config: SelectConfig
) -> list[Launch]:
    sequences, queries, count = scores.shape
    words = (
        *(scores.address, *scores.strides[:2]),
        *_integers(lengths or 0),
        *_integers(first_pos or 0),
        *(out.address, queries, count, k, out.shape[-1], first_pos is not None),
    )
    rounds = 3 if scores.dtype == torch.float32 else 2
    shared_bytes = rounds * _HISTOGRAM_BYTES + _NOTE_BYTES + 2 * config.tile
    constants: Constants = {
        "Score": "unsigned" if scores.dtype == torch.float32 else "unsigned short",
        "IS_FLOAT16": scores.dtype == torch.float16,
        "POOL": pool,
        "CLUSTER": config.blocks,
        # A lone block is launched as no cluster at all, which the hardware places sooner.
        "CLUSTER_DIMENSIONS": "__cluster_dims__(CLUSTER, 1, 1)" if config.blocks > 1 else "",
        "WARPS": config.warps,
        "KEYS": config.keys,
        "SHARED_BYTES": shared_bytes,
        "ARGUMENT_WORDS": len(words),
    }
    blocks = sequences * queries * config.blocks
    return [Launch(source_of(KERNEL, constants), blocks, 32 * config.warps, shared_bytes, (), words)]


def select(request: Request, out: Tensor, config: SelectConfig) -> None:
    """Fill `out`, in one launch."""
    scores, k, pool, lengths, first_pos = request
    numbers = [view(each) if isinstance(each, Tensor) else each for each in (lengths, first_pos)]
    launch.run(_plan, scores.device, view(scores), view(out), *numbers, k, pool, config)
