"""The copy of a matrix that `HopperConfig.repacks` asks for, and the launch of repack.cu that fills it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.fp8 import E4M3
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.problem import Chunk
from sparsemesh.moe.quantized.activations import BLOCK, code_bytes
from sparsemesh.moe.quantized.formats import E8M0
from sparsemesh.moe.weights import ExpertMatrix

_SCALE_BLOCK = 32


def codes_type(matrix: ExpertMatrix[Any]) -> torch.dtype:
    """What the MMAs take its weights as, beside FP8 rows."""
    return torch.float8_e5m2 if matrix.bits == 4 else E4M3


def applies(config: HopperConfig, fp8: bool, matrix: ExpertMatrix[Any], backward: bool, chunk: Chunk) -> bool:
    """Forward reads FP8 weights as they are. Each chunk would copy the matrix again, for a part of the rows."""
    return config.repacks and fp8 and chunk.of == 1 and (backward or matrix.bits == 4)


def new_copy(like: Tensor, matrix: ExpertMatrix[Any], columns: int, backward: bool) -> ExpertMatrix[Tensor]:
    """`[E, M, K]`. To the other plans it is a matrix in FP8, whatever `codes_type` says."""
    experts, rows = matrix.values.shape[0], sum(each.shape[1] for each in matrix.parts)
    size_m, size_k = (columns, code_bytes(rows)) if backward else (rows, code_bytes(columns))
    scales = like.new_empty(experts, size_m // _SCALE_BLOCK, size_k // _SCALE_BLOCK, dtype=torch.float32)
    return ExpertMatrix(like.new_empty(experts, size_m, size_k, dtype=E4M3), scales=scales)


def _strided(view: View | None) -> tuple[int, ...]:
    return (0, 0, 0) if view is None else (view.address, *(view.dtype.itemsize * view.strides[at] for at in (0, 1)))


def plan(
    matrix: ExpertMatrix[View], columns: int, backward: bool, chunk: Chunk, codes: View, scales: View
) -> list[Launch]:
    """Fill the tensors of a `new_copy`."""
    assert matrix.scales is not None
    (experts, rows, _), given = matrix.values.shape, (matrix.values, matrix.second, matrix.scales, matrix.second_scales)
    words = tuple(word for each in given for word in _strided(each))
    words += (codes.address, scales.address, experts, rows, rows * len(matrix.parts), columns)
    constants: Constants = {"BITS": matrix.bits, "SCALES_E8M0": matrix.scales.dtype in E8M0, "M_MAJOR": backward}
    source = source_of(Path(__file__).with_name("repack.cu"), constants | {"ARGUMENT_WORDS": len(words)})
    warps = experts * codes.shape[1] // _SCALE_BLOCK * codes.shape[2] // BLOCK
    return [Launch(source, -(-warps // 4), 128, 0, (), words, early=not chunk.first_sms)]
