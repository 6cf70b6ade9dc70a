"""Launching either Triton path."""

import torch
from torch import Tensor

from sparsemesh.selection.backends.triton.one_block import select_row_kernel
from sparsemesh.selection.backends.triton.radix import BINS
from sparsemesh.selection.backends.triton.spread import count_part_kernel, write_part_kernel
from sparsemesh.selection.configs import SelectConfig
from sparsemesh.selection.problem import INFINITY_BITS, Request


def select(request: Request, out: Tensor, config: SelectConfig) -> None:
    """Fill `out`."""
    scores, k, pool, lengths, first_pos = request
    rounds, grid = scores.element_size(), (request.rows, config.blocks)
    bits = scores.view(torch.int32 if rounds == 4 else torch.int16)
    source = bits, bits.stride()[:2], lengths, None if lengths is None else lengths.stride(), *bits.shape[1:], k
    tail = (first_pos, first_pos.stride(0), 0) if isinstance(first_pos, Tensor) else (None, 0, first_pos)
    options = {
        "INFINITY": INFINITY_BITS[scores.dtype],
        "ROUNDS": rounds,
        "TILE": config.tile,
        "num_warps": config.warps,
    }
    if config.blocks == 1:
        select_row_kernel[grid](*source, out, out.shape[-1], *tail, POOL=pool, **options)
        return
    histograms = out.new_empty(request.rows, rounds, config.blocks, BINS.value)
    for round in range(rounds):
        count_part_kernel[grid](*source, histograms, round, PARTS=config.blocks, **options)
    write_part_kernel[grid](*source, histograms, out, out.shape[-1], *tail, POOL=pool, PARTS=config.blocks, **options)
