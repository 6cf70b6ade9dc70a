"""The four kernels as `Product`s: their compile-time constants, and their arguments in the order of the C++ structs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsemesh.hopper.compiler import Source
from sparsemesh.hopper.launch import SHARED_BYTES, Product, TensorMap
from sparsemesh.moe.activation import Activation
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.kernels.activation_backward import ActivationGradients
from sparsemesh.moe.kernels.operands import Gathered
from sparsemesh.moe.problem import Experts, is_flipped

COLUMNS = 256
"""Of one tile of a row product."""
_TYPES = {torch.bfloat16: "Bfloat16", torch.float16: "Float16", torch.float32: "float"}
X = dict(PATIENCE=2, X_STORE_POLICY=0, X_CS='""', X_COMMON_POLICY=0, X_ALIAS=0, X_FENCE=1, X_BAND=16, X_SLEEP=0, X_HINT='""', X_NOTICE=8, X_CLOCK=0, X_PREF=0, X_GROUP=4)


@cache
def _source(name: str, numbers: int, activation: Activation | None = None, **constants: Any) -> Source:
    """`numbers` counts the argument's eight-byte words, for the kernel to check against its struct."""
    if activation is not None:
        constants |= {
            "CURVE": activation.curve,
            "GATED": activation.gated,
            "SHIFTED": activation.shifted,
            "SLOPE": activation.slope,
            "CLAMPED": activation.clamp is not None,
            "LIMIT": activation.clamp or 0.0,
        }
    types = {name: _TYPES[value] for name, value in constants.items() if isinstance(value, torch.dtype)}
    constants |= types | {"SHARED_BYTES": SHARED_BYTES, "ARGUMENT_BYTES": -(-numbers // 8) * 64} | X
    return Source(Path(__file__).with_name(f"{name}.cu"), tuple(constants.items()))


def _product(
    name: str, tokens: Tensor | Gathered, config: HopperConfig, maps: tuple[TensorMap | None, ...],
    fields: tuple[int, ...], **constants: Any,
) -> Product:  # fmt: skip
    gathered = isinstance(tokens, Gathered)
    source = _source(
        name,
        16 * len(maps) + 6 + len(fields),
        Element=(tokens.tokens if gathered else tokens).dtype,
        CLUSTER=config.cluster,
        GATHERED=gathered,
        TOP_K=tokens.top_k if gathered else 1,
        **constants,
    )
    return Product(source, config.cluster, maps, fields)


def _rows(rows: Tensor | None) -> tuple[int, int]:
    return (0, 0) if rows is None else (rows.data_ptr(), rows.stride(-2) * rows.element_size())


def _gathered(tokens: Tensor | Gathered) -> tuple[int, ...]:
    return (*_rows(tokens.tokens), tokens.slot_of_row.data_ptr()) if isinstance(tokens, Gathered) else (0, 0, 0)


def _matrix_maps(matrices: Tensor, halves: bool = False) -> list[TensorMap]:
    """`[E, rows, columns]` as it lies in memory, or the upper and the lower half of it."""
    (experts, rows, columns), (expert_stride, row_stride, column_stride) = matrices.shape, matrices.stride()
    rows //= 1 + halves
    sizes, stride = ((rows, columns), column_stride) if is_flipped(matrices) else ((columns, rows), row_stride)
    starts = (matrices.data_ptr() + 2 * half * rows * row_stride for half in range(1 + halves))
    return [TensorMap(start, (*sizes, experts), (stride, expert_stride), (64, 1)) for start in starts]


def _row_product(
    name: str, rows: Tensor | Gathered, matrices: list[TensorMap], bias: Tensor | None, config: HopperConfig,
    epilogue: tuple[int, ...], *, across: bool, halves: bool = False, **constants: Any,
) -> Product:  # fmt: skip
    """The matrices lie `across` if their contiguous dimension is the result's columns, not the one summed over."""
    terms = 1 if halves else len(matrices)
    depth, width = matrices[0].sizes[1::-1] if across else matrices[0].sizes[:2]
    sorted_rows = None
    if isinstance(rows, Tensor):
        box = (1, 16 if config.rows % 32 else 32)
        sorted_rows = TensorMap(rows.data_ptr(), (depth, terms, rows.shape[0]), (depth, rows.stride(0)), box)
    biases = (0, 0, 0) if bias is None else (bias.data_ptr(), *bias.stride())
    return _product(
        name, rows, config, (sorted_rows, *matrices, None)[:3], (terms, depth, width, *_gathered(rows), *biases, *epilogue),
        ROWS=config.rows, ACROSS=across, HALVES=halves, BIASED=bias is not None, **constants,
    )  # fmt: skip


def up(x: Tensor | Gathered, experts: Experts, pre: Tensor | None, hidden: Tensor, config: HopperConfig) -> Product:
    """From the sorted rows of x, fill `hidden [R, I]` with the activation, and `pre [R, 2I]` if it is given."""
    halves = experts.activation.gated and not experts.interleaved
    if experts.up is None:
        matrices = _matrix_maps(experts.gate_up, halves)
    else:
        matrices = _matrix_maps(experts.gate_up) + _matrix_maps(experts.up)
    return _row_product(
        "up", x, matrices, experts.gate_up_bias, config, (*_rows(pre), *_rows(hidden)),
        across=is_flipped(experts.gate_up), halves=halves, activation=experts.activation, INTERLEAVED=experts.interleaved,
    )  # fmt: skip


def down(hidden: Tensor, experts: Experts, out: Tensor, config: HopperConfig) -> Product:
    """Fill `out [R, H]` with `hidden [R, I]` times `down` transposed, plus the bias."""
    matrices, across = _matrix_maps(experts.down), is_flipped(experts.down)
    return _row_product("project", hidden, matrices, experts.down_bias, config, _rows(out), across=across)


def input_gradient(grad_pre: Tensor, gate_up: Sequence[Tensor], out: Tensor, config: HopperConfig) -> Product:
    """Fill `out [R, H]` with `grad_pre [R, 2I]` times `gate_up`, which is one tensor or a pair."""
    matrices = [tensor_map for matrix in gate_up for tensor_map in _matrix_maps(matrix)]
    return _row_product("project", grad_pre, matrices, None, config, _rows(out), across=not is_flipped(gate_up[0]))


def activation_backward(
    grad_out: Tensor | Gathered, pre: Tensor, weights: Tensor, slot_of_row: Tensor, experts: Experts,
    out: ActivationGradients, config: HopperConfig,
) -> Product:  # fmt: skip
    """Fill `out` from the sorted rows of the output gradient, `pre [R, 2I]` and the routing `weights [T, K]`."""
    epilogue = (weights.data_ptr(), slot_of_row.data_ptr(), *(word for rows in (pre, *out) for word in _rows(rows)))
    return _row_product(
        "activation_backward", grad_out, _matrix_maps(experts.down), None, config, epilogue,
        across=not is_flipped(experts.down), activation=experts.activation, INTERLEAVED=experts.interleaved,
        Weight=weights.dtype,
    )  # fmt: skip


def _windows(rows: Tensor | Gathered) -> TensorMap | None:
    if isinstance(rows, Gathered):
        return None
    (count, width), stride = rows.shape, rows.stride(0)
    return TensorMap(rows.data_ptr(), (width, 64, count), (stride, stride), (64, 1))


def matrix_gradient(
    tokens: Tensor | Gathered, units: Tensor, out: Tensor, config: HopperConfig, *, tokens_first: bool
) -> Product:
    """Over each expert's rows, fill `out` with `tokens.T @ units` if `tokens_first`, and else with its transpose."""
    if is_flipped(out):
        out, tokens_first = out.mT, not tokens_first
    fields = (out.shape[1 if tokens_first else 2], units.shape[1], *_gathered(tokens), *_rows(out), out.stride(0))
    maps = (_windows(tokens), _windows(units))
    return _product("matrix_gradient", tokens, config, maps, fields, TRANSPOSED=not tokens_first, BIASED=False, Out=out.dtype)
