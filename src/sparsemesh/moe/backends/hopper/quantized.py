"""What the kernels are told of a quantized matrix, and which ones they can read."""

from typing import Any, NamedTuple

import torch

from sparsemesh.core.fp8 import E4M3
from sparsemesh.hopper.compiler import Constants
from sparsemesh.hopper.launch import View
from sparsemesh.moe.quantized.activations import BLOCK
from sparsemesh.moe.quantized.formats import E8M0, FP8, INT4, NF4
from sparsemesh.moe.weights import ExpertMatrix, Experts

AS_GIVEN = "AS_GIVEN"


class Decoding(NamedTuple):
    """Its share of a GEMM's constants, and the words of slab.cuh's two `Scales`."""

    constants: Constants
    words: tuple[int, ...]


def order_for(matrix: ExpertMatrix[Any], fp8: bool) -> str:
    """The `ColumnOrder` of the rows that its forward takes."""
    if matrix.scales is None or (fp8 and matrix.bits == 8):
        return AS_GIVEN
    if fp8:
        return "QUARTERS"
    return "TWO_PAIRS" if matrix.format is FP8 else "FOUR_PAIRS" if matrix.format is NF4 else "SPLIT_PAIRS"


def codes_type(matrix: ExpertMatrix[Any]) -> torch.dtype:
    """What the MMAs take its weights as, beside FP8 rows."""
    return torch.float8_e5m2 if matrix.bits == 4 else E4M3


def as_bytes(data: View) -> View:
    """The codes as TMA copies them."""
    size, (experts, rows, columns) = data.dtype.itemsize, data.shape
    strides = size * data.strides[0], size * data.strides[1], data.strides[2]
    return View(data.address, (experts, rows, size * columns), strides, torch.uint8)


def is_readable(matrix: ExpertMatrix[View]) -> bool:
    """Whether slab.cuh takes its scales, and its codes lie by rows. Those must be aligned like any matrix's values."""
    strides = set()
    for data, scales in matrix.scaled_parts:
        assert scales is not None
        size, (expert_stride, row_stride, step) = scales.dtype.itemsize, scales.strides
        if data.strides[2] != 1 or (step != 1 and scales.shape[2] > 1) or size * row_stride * data.shape[1] >= 2**30:
            return False
        if matrix.format is not FP8 and (scales.address % 8 or size * expert_stride % 8):
            return False
        if matrix.format is INT4 and scales.dtype != torch.bfloat16:
            return False
        strides.add(row_stride)
    return len(strides) == 1


def suits_fp8(experts: Experts[View], backward: bool) -> bool:
    """Whether FP8 weights keep their scale for a whole block of the activations, and no term begins within one."""
    _, model_width, expert_width = experts.sizes
    for matrix, columns in ((experts.gate_up, model_width), (experts.down, expert_width)):
        assert matrix.scales is not None
        grid = matrix.scales.shape[1:]
        if matrix.format is FP8 and FP8.find_block(matrix.values.shape[1], columns, grid) != (BLOCK, BLOCK):
            return False
    return not (backward and experts.gate_up.second is not None and experts.splits_a_block)


def decoding(matrix: ExpertMatrix[View], columns: int, in_halves: bool, window: int = 256) -> Decoding:
    """For a GEMM that takes a pair, the halves of one matrix, or else a whole one, `window` columns at a time."""
    found, first, rows = matrix.format, matrix.scales, matrix.values.shape[1]
    assert found is not None
    assert first is not None
    height, width = found.find_block(rows, columns, first.shape[1:]) or found.blocks[0]
    size = first.dtype.itemsize
    row_stride, second, rows_before = size * first.strides[1], matrix.second_scales or first, 0
    if in_halves and matrix.second is None:
        rows //= 2
        if height == 1:
            second = first._replace(address=first.address + rows * row_stride)
        else:
            rows_before = rows
    constants: Constants = {
        "Quantized": found.name.capitalize(),
        "SCALE_COLUMNS": width,
        "SCALES_E8M0": first.dtype in E8M0,
        "SCALES_ALIGNED": found is FP8 or row_stride % min(window // width * size, 8) == 0,
    }
    words = [
        (scales.address, size * scales.strides[0], row_stride, before, rows, columns)
        for scales, before in ((first, 0), (second, rows_before))
    ]
    return Decoding(constants, words[0] + words[1])
