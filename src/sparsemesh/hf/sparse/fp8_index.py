"""An indexer's keys in FP8, as DeepSeek-V3.2 serves them: rotated by a Hadamard matrix and rounded, like the queries.

A **packed key** is a row of uint8: the e4m3 codes, and in its last four bytes their float32 scale. So whatever moves
the cache's rows moves the scales too. Operators hide e4m3 from `torch.compile`, as Triton lacks it on sm_80.
"""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.fp8 import E4M3
from sparsemesh.core.operators import define_operator
from sparsemesh.sparse.api import quantize_index, select_keys

_ALIGNMENT, _SCALE_BYTES = 16, 4
"""A row's length is a multiple of the first, so that the kernels load 16 bytes at once."""


def is_packed(keys: Tensor) -> bool:
    """Whether these are packed keys, and not floats."""
    return keys.dtype == torch.uint8


def _new_packed(keys: Tensor) -> Tensor:
    width = (keys.shape[2] + _SCALE_BYTES + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return keys.new_zeros(*keys.shape[:2], width, dtype=torch.uint8)


def _parts(rows: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Views of the codes and the scales."""
    return rows[..., :dim].view(E4M3), rows.view(torch.float32)[..., -1]


def _pack(keys: Tensor) -> Tensor:
    rows = _new_packed(keys)
    for place, part in zip(_parts(rows, keys.shape[2]), quantize_index(keys, hadamard=True), strict=True):
        place.copy_(part)
    return rows


def select_from_packed(q: Tensor, rows: Tensor, weights: Tensor, select_k: int, **options: Any) -> Tensor:
    """`select_keys`, for unrounded queries and packed keys."""
    (codes, q_scales), (keys, key_scales) = quantize_index(q, hadamard=True), _parts(rows, q.shape[3])
    return select_keys(codes, keys, weights, select_k, q_scales=q_scales, key_scales=key_scales, **options)


def select_tokens(q: Tensor, rows: Tensor, weights: Tensor, select_k: int, first: int | Tensor, scale: float) -> Tensor:
    """The same, where a compiler may look. Other calls skip the operator, so that the simulator sees the work."""
    start = (first, 0) if isinstance(first, Tensor) else (None, first)
    select: Any = _opaque_select if torch.compiler.is_compiling() else _select
    tokens: Tensor = select(q, rows, weights, select_k, *start, scale)
    return tokens


def _select(
    q: Tensor, rows: Tensor, weights: Tensor, select_k: int, positions: Tensor | None, first: int, scale: float
) -> Tensor:
    first_pos = first if positions is None else positions
    return select_from_packed(q, rows, weights, select_k, first_pos=first_pos, scale=scale)


pack_keys = define_operator("pack_index_keys(Tensor keys) -> Tensor", _pack, _new_packed)
_opaque_select = define_operator(
    "select_packed_tokens(Tensor q, Tensor rows, Tensor weights, int select_k, Tensor? positions, SymInt first,"
    " float scale) -> Tensor",
    _select,
    lambda q, rows, weights, select_k, *_: q.new_empty(*q.shape[:2], select_k, dtype=torch.int32),
)
