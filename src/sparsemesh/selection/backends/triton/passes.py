"""Launching the Triton paths."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.selection.backends.triton.levels import keep_tile_kernel, select_tile_kernel
from sparsemesh.selection.backends.triton.one_block import select_row_kernel
from sparsemesh.selection.backends.triton.radix import BINS
from sparsemesh.selection.backends.triton.spread import count_part_kernel, write_part_kernel
from sparsemesh.selection.configs import GROUP, SelectConfig, levels_of, room_for
from sparsemesh.selection.problem import INFINITY_BITS, Request


def select(request: Request, out: Tensor, config: SelectConfig) -> None:
    """Fill `out`. The config must take the request's sizes."""
    scores, first_pos = request.scores, request.first_pos
    bits = scores.view(torch.int32 if scores.element_size() == 4 else torch.int16)
    tail = (first_pos, first_pos.stride(0), 0) if isinstance(first_pos, Tensor) else (None, 0, first_pos)
    (_in_levels if config.levels else _by_radix)(request, bits, (out, out.shape[-1], *tail), config)


def _in_levels(request: Request, bits: Tensor, result: tuple[Any, ...], config: SelectConfig) -> None:
    scores, k, pool, lengths, _ = request
    indices, room = None, room_for(k)
    for level, tiles in levels_of(config, bits.shape[2], k):
        sequences, queries, count = bits.shape
        strides = bits.stride(0) * (sequences > 1), bits.stride(1) * (queries > 1)
        source = bits, *strides, lengths, None if lengths is None else lengths.stride(), queries, count, k, indices
        options = {
            "INFINITY": INFINITY_BITS[scores.dtype],
            "ALIGNED": bits.data_ptr() % 16 == 0 and not any(each % GROUP for each in (*strides, count)),
            "WARPS": level.warps,
            "KEYS": level.keys,
            "num_warps": level.warps,
            "maxnreg": 128,  # Left alone, ptxas takes more for 64 keys, and an SM holds only one block of 8 warps.
        }
        if tiles == 1:
            select_tile_kernel[request.rows, 1](*source, *result, POOL=pool, **options)
            return
        bits = bits.new_empty(sequences, queries, tiles * room)
        indices = bits.new_empty(bits.shape, dtype=torch.int32)
        lengths = None if lengths is None else indices.new_empty(sequences, queries)
        keep_tile_kernel[request.rows, tiles](*source, bits, indices, lengths, room, **options)


def _by_radix(request: Request, bits: Tensor, result: tuple[Any, ...], config: SelectConfig) -> None:
    scores, k, pool, lengths, _ = request
    rounds, grid = scores.element_size(), (request.rows, config.blocks)
    source = bits, bits.stride()[:2], lengths, None if lengths is None else lengths.stride(), *bits.shape[1:], k
    options = {
        "INFINITY": INFINITY_BITS[scores.dtype],
        "ROUNDS": rounds,
        "TILE": config.tile,
        "num_warps": config.warps,
    }
    if config.blocks == 1:
        select_row_kernel[grid](*source, *result, POOL=pool, **options)
        return
    histograms = bits.new_empty(request.rows, rounds, config.blocks, BINS.value, dtype=torch.int32)
    for round in range(rounds):
        count_part_kernel[grid](*source, histograms, round, PARTS=config.blocks, **options)
    write_part_kernel[grid](*source, histograms, *result, POOL=pool, PARTS=config.blocks, **options)
