"""The kernels' compile-time constants, and their arguments in the order of the C++ structs.

Each public function plans one step of `Backend`, from a `Layer` and that step's operands.
"""

from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

import torch

from sparsemesh.core.fp8 import E4M3
from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch, TensorMap, box_width
from sparsemesh.hopper.launch import View
from sparsemesh.hopper.pipeline import BLOCK_M, MMA_M, GemmTypes, GroupedGemm
from sparsemesh.moe.backends.hopper import quantized
from sparsemesh.moe.problem import WHOLE, Chunk
from sparsemesh.moe.quantized.activations import BLOCK, code_bytes
from sparsemesh.moe.weights import ExpertMatrix, Experts

_FOLDER = Path(__file__).parent


class Layer(NamedTuple):
    """What the GEMMs of one pass have in common."""

    experts: Experts[View]
    slot_of_row: View
    row_of_slot: View
    block_n: int
    """The most rows of a tile."""
    offsets: View | None = None
    chunk: Chunk = WHOLE
    tall: bool = False
    """`HopperConfig.tall`."""
    repacked: ExpertMatrix[View] | None = None
    """What `repack` has made of the matrix, if that is the plan's only one."""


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


def _rows_map(rows: View, terms: int, box_rows: int) -> TensorMap:
    """`[R, terms * K]`."""
    size_k = rows.shape[1] // terms
    return TensorMap(rows.address, rows.dtype, (size_k, terms, rows.shape[0]), (size_k, rows.strides[0]), (1, box_rows))


def _in_bytes(found: TensorMap) -> TensorMap:
    size, (width, rows, count), (first, second) = found.dtype.itemsize, found.sizes, found.strides
    return TensorMap(found.address, torch.uint8, (size * width, rows, count), (size * first, size * second), found.box)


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


def _operand_b(layer: Layer, rows: View, gathered: bool) -> tuple[Constants, tuple[int, ...]]:
    """Rows that lie in expert order, or tokens that are `gathered` into it."""
    constants: Constants = {"GATHERED": gathered, "TOP_K": layer.row_of_slot.shape[1] if gathered else 1}
    return constants, (*_rows(rows), layer.slot_of_row.address if gathered else 0)


def _within_float32(positive: float) -> float:
    return min(max(positive, 1.2e-38), 3.4e38)


def activation_constants(experts: Experts[View]) -> Constants:
    """Those of activation.cuh."""
    activation = experts.activation
    gate_cap, up_cap = activation.caps or (1.0, 1.0)
    return {
        "CURVE": activation.curve,
        "GATED": activation.gated,
        "SHIFTED": activation.shifted,
        "SLOPE": _within_float32(activation.slope),
        "CLAMPED": activation.clamp is not None,
        "LIMIT": _within_float32(activation.clamp or inf),
        "CLAMPS_AFTER": activation.clamps_after,
        "CAPPED": activation.caps is not None,
        "GATE_CAP": gate_cap,
        "UP_CAP": up_cap,
        # Rounded once, from float64, as Triton's are.
        "GATE_CAP_INVERSE": 1 / gate_cap,
        "UP_CAP_INVERSE": 1 / up_cap,
        "INTERLEAVED": experts.interleaved,
    }


def _fp8_rows(wanted: int, matrix: ExpertMatrix[View], k_major: bool, splits_box: bool, has_lora: bool) -> int:
    """Those of a tile, as far as the registers hold them beside the partial sums."""
    # Of blocks of 128, fp8_swapped.cuh takes one scale for each box, so the second half may not begin within one.
    if wanted > 96 and k_major and matrix.bits == 8 and not splits_box:
        return 2 * MMA_M
    return min(wanted, 80 if has_lora or (matrix.bits == 4 and not k_major) else 96)


def _row_gemm(
    name: str, layer: Layer, rows: View, low: View | None, given: ExpertMatrix[View], result: torch.dtype,
    epilogue: tuple[int, ...], *, transpose: bool, gathered: bool = False, in_halves: bool = False,
    more: Constants | None = None,
) -> GroupedGemm:  # fmt: skip
    """`rows` times the matrix, or in forward its transpose. A pair are the result's halves, or the terms of a sum."""
    is_quantized, fp8 = given.scales is not None, rows.dtype == torch.uint8
    factor, bias = (given.b, given.bias) if transpose else (given.a, None)
    columns = layer.experts.sizes[2 if given is layer.experts.down else 1] if is_quantized else given.values.shape[2]
    codes_type = quantized.codes_type(given)
    if layer.repacked:
        given, columns, transpose = layer.repacked, layer.repacked.values.shape[2], True
    parts = [quantized.as_bytes(each) for each in given.parts] if is_quantized else given.parts
    matrices = halves(parts[0]) if in_halves and given.second is None else parts
    size_k, size_m = (columns, matrices[0].shape[1]) if transpose else (matrices[0].shape[1], columns)
    is_tall = layer.tall and is_quantized and not (gathered or fp8)
    block_n, block_m = (2 * layer.block_n, BLOCK_M // 2) if is_tall else (layer.block_n, BLOCK_M)
    if fp8:
        splits_box = in_halves and given.second is None and size_m % MMA_M > 0 and not layer.repacked
        block_n = _fp8_rows(block_n, given, transpose, splits_box, bool(low))
    terms, box_rows = 1 if in_halves else len(matrices), 16 if block_n % 32 else 32
    constants, b_words = _operand_b(layer, rows, gathered)
    m_major = is_transposed(matrices[0]) == transpose
    constants |= {"ROWS": block_n, "BOX_ROWS": box_rows, "M_MAJOR": m_major, "HALVES": in_halves}
    constants |= {"BIASED": bias is not None, "Bias": bias.dtype if bias else result}
    codes = rows._replace(shape=(rows.shape[0], code_bytes(terms * size_k))) if fp8 else rows
    maps = [None if gathered else _rows_map(codes, terms, box_rows), matrix_map(matrices[0]), matrix_map(matrices[-1])]
    constants["RANK"] = low.shape[1] * low.dtype.itemsize // rows.dtype.itemsize if low else 0
    if low and factor:
        maps += [_in_bytes(each) if fp8 else each for each in (matrix_map(factor), _rows_map(low, 1, box_rows))]
    bias_words = (0, 0, 0) if bias is None else (bias.address, *bias.strides)
    words = (terms, size_k, size_m, *b_words, *bias_words, *epilogue)
    if is_quantized:
        decoding = quantized.decoding(given, columns, in_halves, 256 if transpose else block_m)
        constants, words = constants | decoding.constants, words + decoding.words
    if fp8:
        types = GemmTypes(codes_type, E4M3, result)
    else:
        types = GemmTypes(_one_dtype(*([rows] if is_quantized else matrices), factor), _one_dtype(rows, low), result)
    path, multicasts = _FOLDER / f"{name}.cu", is_tall or not is_quantized
    return GroupedGemm(path, types, constants | (more or {}), tuple(maps), words, multicasts, block_m)


def up(layer: Layer, x: View, pre: View | None, hidden: View, low: View | None, permutes: bool = False) -> GroupedGemm:
    """From the tokens `x [T, H]`, fill `hidden [R, I]` with the activation, and `pre [R, 2I]` if it is given."""
    experts = layer.experts
    order = quantized.order_for(experts.down, experts.fp8) if permutes else quantized.AS_GIVEN
    return _row_gemm(
        "up", layer, x, low, experts.gate_up, experts.dtype, (*_rows(pre), *_rows(hidden)), transpose=True,
        gathered=True, in_halves=experts.in_halves, more=activation_constants(experts) | {"HIDDEN_ORDER": order},
    )  # fmt: skip


def _chunk_rows(layer: Layer) -> tuple[int, int, int]:
    assert layer.offsets is not None
    return layer.offsets.address, layer.offsets.shape[0] - 1, layer.chunk.number


def permute(layer: Layer, rows: View, out: View, independent: bool = False) -> Launch:
    """Give contiguous `out` the columns of `rows` in the order of a quantized matrix's forward.

    Tokens go to a buffer of their own, for `gate_up`. Sorted rows stay in place, for `down`.
    """
    (count, width), chunk, threads, experts = rows.shape, layer.chunk, 128, layer.experts
    matrix, columns = (experts.down, experts.sizes[2]) if rows == out else (experts.gate_up, experts.sizes[1])
    top_k, piece = layer.row_of_slot.shape[1] if chunk.of > 1 and rows != out else 0, BLOCK if experts.fp8 else 32
    pieces = (layer.slot_of_row.shape[0] if top_k else count) * width // piece
    words = (rows.address, out.address, _vectors(rows, rows.strides[0]), pieces, width // piece, -(-columns // piece))
    routing = (*_chunk_rows(layer), layer.slot_of_row.address, independent)
    constants: Constants = {"CHUNKS": chunk.of, "TOP_K": top_k, "ARGUMENT_WORDS": len(words + routing)}
    source = source_of(_FOLDER / "permute.cu", constants | {"ORDER": quantized.order_for(matrix, experts.fp8)})
    blocks = -(-pieces * _vectors(rows, piece) // (4 * threads))
    return Launch(source, blocks, threads, 0, (), words + routing, early=not chunk.first_sms)


permute_beside_sort = partial(permute, independent=True)
"""It reads nothing that the kernel ahead of it writes, so the two run at once."""


def pack(
    layer: Layer, tokens: View, out: View, independent: bool = False, permutes: bool = False, is_sorted: bool = False
) -> Launch:
    """Fill `out` with the packed rows of `tokens [T, C]`, or with the chunk's, if those are sorted rows."""
    (count, width), each = tokens.shape, 4
    order = quantized.order_for(layer.experts.gate_up, fp8=True) if permutes else quantized.AS_GIVEN
    own_rows = _chunk_rows(layer) if is_sorted else (0, 0, 0)
    words = (tokens.address, out.address, tokens.strides[0], out.strides[0], count, width, *own_rows, independent)
    constants: Constants = {"Element": tokens.dtype, "ORDER": order, "TOKENS": each, "ARGUMENT_WORDS": len(words)}
    constants["CHUNKS"] = layer.chunk.of if is_sorted else 1
    source, warps = source_of(_FOLDER / "pack.cu", constants), -(-count // each) * -(-width // 256)
    return Launch(source, -(-warps // 4), 128, 0, (), words, early=not layer.chunk.first_sms)


pack_beside_sort, pack_sorted = partial(pack, independent=True), partial(pack, is_sorted=True)
PERMUTING: dict[object, object] = {each: partial(each, permutes=True) for each in (up, pack, pack_beside_sort)}
"""For a step that writes a GEMM's rows, the same with `permute` of those."""


def down(layer: Layer, hidden: View, out: View, low: View | None) -> GroupedGemm:
    """Fill `out [R, H]` with `hidden [R, I]` times `down` transposed, plus the bias."""
    return _row_gemm("project", layer, hidden, low, layer.experts.down, out.dtype, _rows(out), transpose=True)


def input_gradient(layer: Layer, grad_pre: View, out: View, low: View | None) -> GroupedGemm:
    """Fill `out [R, H]` with `grad_pre [R, 2I]` times `gate_up`."""
    return _row_gemm("project", layer, grad_pre, low, layer.experts.gate_up, out.dtype, _rows(out), transpose=False)


def activation_backward(
    layer: Layer, grad_out: View, pre: View, weights: View, grad_pre: View | None, hidden: View | None,
    parts: View | None, low: View | None,
) -> GroupedGemm:  # fmt: skip
    """From `grad_out [T, H]`. Float32 `parts [R, ceil(I / BLOCK_M)]` gets the routing weights' gradient in terms."""
    outputs = (*_rows(grad_pre), *_rows(hidden), parts.address if parts else 0)
    packs = grad_pre.dtype == torch.uint8 if grad_pre else layer.experts.fp8
    types: Constants = {"RoutingWeight": weights.dtype, "GradPre": E4M3 if packs else pre.dtype}
    return _row_gemm(
        "activation_backward", layer, grad_out, low, layer.experts.down, _one_dtype(pre, hidden),
        (weights.address, layer.slot_of_row.address, *_rows(pre), *outputs),
        transpose=False, gathered=True, more=activation_constants(layer.experts) | types,
    )  # fmt: skip


def _weight_gradient(layer: Layer, tokens: View, units: View, out: View, *, tokens_first: bool) -> GroupedGemm:
    """Over each expert's rows, fill `out` with gathered `tokens.T @ units` if `tokens_first`, else its transpose."""
    constants, b_words = _operand_b(layer, tokens, gathered=True)
    constants |= {"TRANSPOSED": tokens_first == is_transposed(out), "BIASED": False, "Out": out.dtype}
    strides = (_vectors(out, stride) for stride in matrix_map(out).strides)
    words = (tokens.shape[1], units.shape[1], *b_words, out.address, *strides)
    (count, width), (stride, _), block_k = units.shape, units.strides, box_width(tokens.dtype)
    windows = TensorMap(units.address, units.dtype, (width, block_k, count), (stride, stride), (block_k, 1))
    # Under autocast `out` has the weights' own dtype, but torch's GEMM would first round to that of the activations.
    types = GemmTypes(units.dtype, tokens.dtype, tokens.dtype)
    return GroupedGemm(_FOLDER / "weight_gradient.cu", types, constants, (windows,), words)


down_gradient = partial(_weight_gradient, tokens_first=True)
gate_up_gradient = partial(_weight_gradient, tokens_first=False)


def combine(
    layer: Layer, rows: View, out: View, weights: View | None, parts: View | None, grad_weights: View | None
) -> Launch:
    """Fill `out [T, H]` with the sums of each token's `rows`, times `weights [T, K]` if they are given.

    With `parts [R, P]`, also fill the routing weights' gradient `[T, K]` with the sum of each slot's parts.
    """
    (tokens, width), threads, row_of_slot = out.shape, 128, layer.row_of_slot
    blocks_each = -(-width // (8 * threads))
    words = (rows.address, row_of_slot.address, out.address, width, blocks_each, weights.address if weights else 0)
    summed = (parts.address, grad_weights.address, parts.shape[1]) if parts and grad_weights else (0, 0, 0)
    by_slot = weights or grad_weights or rows
    types: Constants = {"Element": rows.dtype, "Out": out.dtype, "RoutingWeight": by_slot.dtype}
    source = source_of(
        _FOLDER / "combine.cu", types | {"TOP_K": row_of_slot.shape[1], "ARGUMENT_WORDS": len(words + summed)}
    )
    return Launch(source, tokens * blocks_each, threads, 0, (), words + summed)
