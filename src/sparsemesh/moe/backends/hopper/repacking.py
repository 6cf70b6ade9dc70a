"""The copy of a matrix that `HopperConfig.repacks` asks for, and the launch of repack.cu that fills it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.fp8 import E4M3
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View
from sparsemesh.hopper.pipeline import BLOCK_M
from sparsemesh.moe.backends.hopper import quantized
from sparsemesh.moe.backends.hopper.gemms import matrix_map
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.problem import Chunk
from sparsemesh.moe.quantized.activations import BLOCK, code_bytes
from sparsemesh.moe.weights import ExpertMatrix

_SCALE_BLOCK = 32
_SHARED_BYTES = 69 * 1024


def applies(config: HopperConfig, fp8: bool, matrix: ExpertMatrix[Any], backward: bool, chunk: Chunk) -> bool:
    """Forward reads FP8 weights as they are. Each chunk would copy the matrix again, for a part of the rows."""
    return config.repacks and fp8 and chunk.of == 1 and (backward or matrix.bits == 4)


def new_copy(like: Tensor, matrix: ExpertMatrix[Any], columns: int, backward: bool) -> ExpertMatrix[Tensor]:
    """`[E, M, K]`. To the other plans it is a matrix in FP8, whatever `quantized.codes_type` says."""
    experts, rows = matrix.values.shape[0], sum(each.shape[1] for each in matrix.parts)
    size_m, size_k = (columns, code_bytes(rows)) if backward else (rows, code_bytes(columns))
    scales = like.new_empty(experts, size_m // _SCALE_BLOCK, size_k // _SCALE_BLOCK, dtype=torch.float32)
    return ExpertMatrix(like.new_empty(experts, size_m, size_k, dtype=E4M3), scales=scales)


def plan(
    matrix: ExpertMatrix[View], columns: int, backward: bool, chunk: Chunk, codes: View, scales: View
) -> list[Launch]:
    """Fill the tensors of a `new_copy`."""
    (experts, rows, _), parts = matrix.values.shape, [quantized.as_bytes(each) for each in matrix.parts]
    size_m, size_k = (columns, rows) if backward else (rows, columns)
    m_tiles, slabs = -(-size_m // BLOCK_M), -(-size_k * matrix.bits // (8 * BLOCK))
    maps, decoding = (matrix_map(parts[0]), matrix_map(parts[-1])), quantized.decoding(matrix, columns, False)
    words = (*decoding.words, codes.address, scales.address, len(parts), m_tiles, slabs, *codes.shape[1:])
    constants: Constants = {
        "ElementA": quantized.codes_type(matrix),
        "ElementB": E4M3,
        "M_MAJOR": backward,
        "BLOCK_M": BLOCK_M,
    }
    constants |= {"SHARED_BYTES": _SHARED_BYTES, "ARGUMENT_WORDS": 16 * len(maps) + len(words)}
    source = source_of(Path(__file__).with_name("repack.cu"), constants | decoding.constants)
    blocks = experts * len(parts) * m_tiles * slabs
    return [Launch(source, blocks, BLOCK_M, _SHARED_BYTES, maps, words, early=not chunk.first_sms)]
