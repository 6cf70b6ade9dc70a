"""The whole forward pass of few tokens in two launches: the arguments of skinny_up.cu and skinny_down.cu."""

from pathlib import Path
from typing import NamedTuple

from sparsemesh.hopper.compiler import Constants, source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View
from sparsemesh.moe.backends.hopper import gemms, quantized
from sparsemesh.moe.weights import ExpertMatrix, Experts

_FOLDER = Path(__file__).parent
_THREADS, _HEIGHT, _GROUP = 128, 64, 8
_HISTOGRAM_BYTES = 41 * 1024


def suits(slots: int, count: int, model_width: int, expert_width: int) -> bool:
    """Whether a block has the shared memory for histogram.cuh, and for its rows' scales in any format."""
    return slots <= 2**14 and count <= 2**11 and max(model_width, expert_width) <= 2**15


class _Gemm(NamedTuple):
    constants: Constants
    words: tuple[int, ...]
    """skinny.cuh's `Matrix`."""
    blocks_each: int
    shared_bytes: int


def _shared_bytes(bits: int, stages: int, scale_copies: int) -> int:
    """skinny.cuh's `Shared`. Its scales are followed by what a short last stage reads past their end."""
    block_k = 256 if bits < 16 else 128
    stage = _HEIGHT * block_k * bits // 8 + _GROUP * (2 * block_k + 256 // bits)
    return max(stages * stage + 8 * scale_copies * (_HEIGHT if bits == 4 else 4) + 128, _HISTOGRAM_BYTES)


def _gemm(matrix: ExpertMatrix[View], size_k: int, in_halves: bool, experts: Experts[View]) -> _Gemm:
    constants: Constants = {"SCALE_BYTES": 0}
    scales: tuple[int, ...] = (0,) * 12
    parts, bits, scale_copies = matrix.parts, matrix.bits, 0
    if matrix.scales is not None:
        parts, decoding = tuple(map(quantized.as_bytes, parts)), quantized.decoding(matrix, size_k, in_halves)
        size, width = matrix.scales.dtype.itemsize, decoding.constants["SCALE_COLUMNS"]
        assert isinstance(width, int)
        constants = decoding.constants | {"SCALE_BYTES": size}
        # Up to 7 bytes come before a row's scales, and a zero follows them.
        scale_copies, scales = (size * (-(-size_k // width) + 1) + 14) // 8, decoding.words
    if in_halves and matrix.second is None:
        parts = gemms.halves(parts[0])
    m_major, size_m, bias, words = gemms.is_transposed(parts[0]), parts[0].shape[1], matrix.bias, list[int]()
    for part, own_scales in ((parts[0], scales[:4]), (parts[-1], scales[6:10])):
        size = part.dtype.itemsize
        words += part.address, size * part.strides[0], size * part.strides[2 if m_major else 1], *own_scales
    words += size_m, size_k, *((bias.address, *bias.strides) if bias else (0, 0, 0))

    # Three blocks share an SM, or in 4 bits up to five.
    stages = 3 if bits < 16 else 4
    shared_bytes = _shared_bytes(bits, stages, scale_copies)
    constants["SCALE_COPIES"] = scale_copies
    constants |= {"STAGES": stages, "SHARED_BYTES": shared_bytes, "M_MAJOR": m_major, "HALVES": in_halves}
    constants |= {"Element": experts.dtype, "BIASED": bias is not None, "Bias": bias.dtype if bias else experts.dtype}
    return _Gemm(constants, tuple(words), -(-size_m * (1 + in_halves) // _HEIGHT), shared_bytes)


def scratch_size(tokens: int, slots: int, model_width: int, expert_width: int) -> int:
    """In 16-bit elements: the activation, the results by slot, and an int32 for each token and block of columns."""
    return slots * (expert_width + model_width) + 2 * tokens * -(-model_width // _HEIGHT)


def plan(
    experts: Experts[View], x: View, indices: View, weights: View, pre: View | None, scratch: View, out: View,
    offsets: View, slot_of_row: View, row_of_slot: View,
) -> list[Launch]:  # fmt: skip
    """Fill `out`, the routing, and `pre` if it is given. All but x are contiguous."""
    (count, model_width, expert_width), (tokens, top_k) = experts.sizes, indices.shape
    slots, hidden = tokens * top_k, scratch.address
    results, arrivals = hidden + 2 * slots * expert_width, hidden + 2 * slots * (expert_width + model_width)
    groups = min(slots, (slots + (_GROUP - 1) * (count + 1)) // _GROUP)  # At most. "No expert" has some too.
    up = _gemm(experts.gate_up, model_width, experts.in_halves, experts)
    down = _gemm(experts.down, expert_width, False, experts)

    def launch(name: str, gemm: _Gemm, more: Constants, more_blocks: int, *own: int) -> Launch:
        words = (indices.address, slots, count, *gemm.words, *own)
        constants: Constants = {"Index": indices.dtype, "TOP_K": top_k, "ARGUMENT_WORDS": len(words)}
        source = source_of(_FOLDER / f"{name}.cu", gemm.constants | more | constants)
        return Launch(source, more_blocks + groups * gemm.blocks_each, _THREADS, gemm.shared_bytes, (), words)

    activation = gemms.activation_constants(experts) | {"ElementD": experts.dtype}
    inputs = x.address, x.strides[0], pre.address if pre else 0, hidden
    tables = offsets.address, slot_of_row.address, row_of_slot.address, arrivals, tokens * down.blocks_each
    outputs = hidden, results, arrivals, weights.address, out.address
    return [
        launch("skinny_up", up, activation, 1, *inputs, *tables),
        launch("skinny_down", down, {"RoutingWeight": weights.dtype}, 0, *outputs),
    ]
