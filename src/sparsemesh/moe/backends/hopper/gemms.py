"""The kernels' compile-time constants, and their arguments in the order of the C++ structs."""

from math import inf
from pathlib import Path
from typing import NamedTuple

import torch

from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch, TensorMap, box_width
from sparsemesh.hopper.launch import View
from sparsemesh.hopper.pipeline import MMA_M, GemmTypes, GroupedGemm
from sparsemesh.moe.activation import Activation

_FOLDER = Path(__file__).parent


class Parameters(NamedTuple):
    """`Experts`, as views."""

    gate_up: View
    up: View | None
    down: View
    gate_up_bias: View | None
    down_bias: View | None
    activation: Activation
    interleaved: bool

    @property
    def first_matrices(self) -> tuple[View, ...]:
        """`gate_up`, or the pair."""
        return (self.gate_up,) if self.up is None else (self.gate_up, self.up)


class Rows(NamedTuple):
    """An operand in expert order: as it lies, or gathered from tokens through the `slot_of_row` at this address."""

    values: View
    slot_of_row: int = 0
    top_k: int = 0


class ActivationGrads(NamedTuple):
    """`ActivationGradients`, as views."""

    pre: View | None
    weighted_hidden: View | None
    routing_partials: View | None


def is_transposed(matrices: View) -> bool:
    """Whether `[E, rows, columns]` is a transposed view."""
    return matrices.strides[2] != 1


def halves(both: View) -> tuple[View, View]:
    """The first and the second half along dimension 1."""
    first = both._replace(shape=(both.shape[0], both.shape[1] // 2, *both.shape[2:]))
    return first, first._replace(address=both.address + first.shape[1] * both.strides[1] * both.dtype.itemsize)


def matrix_map(matrices: View) -> TensorMap:
    """`[E, rows, columns]` as it lies in memory."""
    (experts, rows, columns), (expert_stride, row_stride, column_stride) = matrices.shape, matrices.strides
    if is_transposed(matrices):
        rows, columns, row_stride = columns, rows, column_stride
    sizes, strides = (columns, rows, experts), (row_stride, expert_stride)
    return TensorMap(matrices.address, matrices.dtype, sizes, strides, (MMA_M, 1))


def _one_dtype(*tensors: View | None) -> torch.dtype:
    """That of tensors which a kernel declares with the same type."""
    dtype, *others = {each.dtype for each in tensors if each}
    if others:
        raise TypeError(f"a Hopper GEMM needs one dtype for these tensors, but got {dtype} and {others[0]}")
    return dtype


def _vectors(view: View, values: int) -> int:
    return values * view.dtype.itemsize // 16


def _rows(rows: View | None) -> tuple[int, int]:
    return (0, 0) if rows is None else (rows.address, _vectors(rows, rows.strides[0]))


def _gathering(rows: Rows) -> tuple[Constants, tuple[int, ...]]:
    constants: Constants = {"GATHERED": rows.top_k > 0, "TOP_K": max(rows.top_k, 1)}
    return constants, (*_rows(rows.values), rows.slot_of_row)


def _within_float32(positive: float) -> float:
    return min(max(positive, 1.2e-38), 3.4e38)


def _activation(experts: Parameters) -> Constants:
    activation = experts.activation
    return {
        "CURVE": activation.curve,
        "GATED": activation.gated,
        "SHIFTED": activation.shifted,
        "SLOPE": _within_float32(activation.slope),
        "CLAMPED": activation.clamp is not None,
        "LIMIT": _within_float32(activation.clamp or inf),
        "INTERLEAVED": experts.interleaved,
    }


def _row_gemm(
    name: str, rows: Rows, matrices: tuple[View, ...], bias: View | None, block_n: int, result: torch.dtype,
    epilogue: tuple[int, ...], *, transpose: bool, in_halves: bool = False, more: Constants | None = None,
) -> GroupedGemm:  # fmt: skip
    """`rows` times the matrices, or their transposes. Two are the halves of the result, or else the terms of a sum."""
    size_k, size_m = matrices[0].shape[:0:-1] if transpose else matrices[0].shape[1:]
    terms, (address, (count, _), (stride, _), dtype) = 1 if in_halves else len(matrices), rows.values
    box_rows = 16 if block_n % 32 else 32
    rows_map = TensorMap(address, dtype, (size_k, terms, count), (size_k, stride), (1, box_rows))
    constants, gathered = _gathering(rows)
    m_major = is_transposed(matrices[0]) == transpose
    constants |= {"ROWS": block_n, "BOX_ROWS": box_rows, "M_MAJOR": m_major, "HALVES": in_halves}
    constants |= {"BIASED": bias is not None, "Bias": bias.dtype if bias else result}
    maps = (None if rows.top_k else rows_map, matrix_map(matrices[0]), matrix_map(matrices[-1]))
    bias_words = (0, 0, 0) if bias is None else (bias.address, *bias.strides)
    words = (terms, size_k, size_m, *gathered, *bias_words, *epilogue)
    types = GemmTypes(_one_dtype(*matrices), dtype, result)
    return GroupedGemm(_FOLDER / f"{name}.cu", types, constants | (more or {}), maps, words)


def up(x: Rows, experts: Parameters, pre: View | None, hidden: View, block_n: int) -> GroupedGemm:
    """From the rows of x, fill `hidden [R, I]` with the activation, and `pre [R, 2I]` if it is given."""
    in_halves = experts.activation.gated and not experts.interleaved
    matrices = halves(experts.gate_up) if in_halves and experts.up is None else experts.first_matrices
    return _row_gemm(
        "up", x, matrices, experts.gate_up_bias, block_n, _one_dtype(pre, hidden), (*_rows(pre), *_rows(hidden)),
        transpose=True, in_halves=in_halves, more=_activation(experts),
    )  # fmt: skip


def down(hidden: View, experts: Parameters, out: View, block_n: int) -> GroupedGemm:
    """Fill `out [R, H]` with `hidden [R, I]` times `down` transposed, plus the bias."""
    rows, bias = Rows(hidden), experts.down_bias
    return _row_gemm("project", rows, (experts.down,), bias, block_n, out.dtype, _rows(out), transpose=True)


def input_gradient(grad_pre: View, experts: Parameters, out: View, block_n: int) -> GroupedGemm:
    """Fill `out [R, H]` with `grad_pre [R, 2I]` times `gate_up`."""
    rows = Rows(grad_pre)
    return _row_gemm("project", rows, experts.first_matrices, None, block_n, out.dtype, _rows(out), transpose=False)


def activation_backward(
    grad_out: Rows, pre: View, weights: View, slot_of_row: int, experts: Parameters, out: ActivationGrads, block_n: int
) -> GroupedGemm:
    """Fill `out` from the rows of the output gradient, `pre [R, 2I]` and the routing `weights [T, K]`."""
    parts = out.routing_partials.address if out.routing_partials else 0
    epilogue = (weights.address, slot_of_row, *_rows(pre), *_rows(out.pre), *_rows(out.weighted_hidden), parts)
    return _row_gemm(
        "activation_backward", grad_out, (experts.down,), None, block_n, _one_dtype(pre, out.pre, out.weighted_hidden),
        epilogue, transpose=False, more=_activation(experts) | {"RoutingWeight": weights.dtype},
    )  # fmt: skip


def weight_gradient(tokens: Rows, units: View, out: View, *, tokens_first: bool) -> GroupedGemm:
    """Over each expert's rows, fill `out` with gathered `tokens.T @ units` if `tokens_first`, else its transpose."""
    constants, gathered = _gathering(tokens)
    constants |= {"TRANSPOSED": tokens_first == is_transposed(out), "BIASED": False, "Out": out.dtype}
    strides = (_vectors(out, stride) for stride in matrix_map(out).strides)
    words = (tokens.values.shape[1], units.shape[1], *gathered, out.address, *strides)
    (count, width), (stride, _), block_k = units.shape, units.strides, box_width(tokens.values.dtype)
    windows = TensorMap(units.address, units.dtype, (width, block_k, count), (stride, stride), (block_k, 1))
    # Under autocast `out` has the weights' own dtype, but torch's GEMM would first round to that of the activations.
    types = GemmTypes(units.dtype, tokens.values.dtype, tokens.values.dtype)
    return GroupedGemm(_FOLDER / "weight_gradient.cu", types, constants, (windows,), words)


def weight_gradients(
    upstream: Rows, x: Rows | None, experts: Parameters, inner: ActivationGrads,
    grad_gate_up: View | None, grad_up: View | None, grad_down: View | None,
) -> list[GroupedGemm]:  # fmt: skip
    """Those of the weight gradients that are asked for. None of them depends on another."""
    work = []
    if grad_down and inner.weighted_hidden:
        work.append(weight_gradient(upstream, inner.weighted_hidden, grad_down, tokens_first=True))
    if x and inner.pre:
        pairs = zip(halves(inner.pre) if experts.up else (inner.pre,), (grad_gate_up, grad_up), strict=False)
        work += [weight_gradient(x, units, out, tokens_first=False) for units, out in pairs if out]
    return work


def combine(
    rows: View, row_of_slot: View, out: View, weights: View, parts: View | None = None, *, weighted: bool
) -> Launch:
    """Fill `out [T, H]` with the sums of each token's `rows`, times `weights [T, K]` if `weighted`.

    With `parts [R, P]`, `weights` gets the routing weights' gradient instead: the sum of each row's parts.
    """
    (tokens, width), threads = out.shape, 128
    blocks_each = -(-width // (8 * threads))
    words = (rows.address, row_of_slot.address, out.address, width, blocks_each, weights.address if weighted else 0)
    summed = (0, 0, 0) if parts is None else (parts.address, weights.address, parts.shape[1])
    types: Constants = {"Element": rows.dtype, "Out": out.dtype, "RoutingWeight": weights.dtype}
    source = source_of(
        _FOLDER / "combine.cu", types | {"TOP_K": row_of_slot.shape[1], "ARGUMENT_WORDS": len(words + summed)}
    )
    return Launch(source, tokens * blocks_each, threads, 0, (), words + summed)
