"""The arguments of sort.cu. Its one launch spares the host Triton's three, and on few slots it is quicker too."""

from pathlib import Path

from sparsemesh.core.devices import GPU
from sparsemesh.hopper.compiler import source_of
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View
from sparsemesh.moe.backends.hopper.gemms import Layer

_MOST_WARPS, _MOST_TURNS, _BATCH = 32, 64, 8


def suits(slots: int, experts: int, gpu: GPU, is_hidden: bool) -> bool:
    """Every block reads all the slots, so an SM may have only as many as one block can take.

    Past half of those, Triton's three launches are quicker, unless this one `is_hidden` behind a permutation.
    """
    return slots * -(-(experts + 1) // gpu.sms) * (1 if is_hidden else 2) <= 32 * _MOST_WARPS * _MOST_TURNS


def sort(layer: Layer, indices: View, zeros: View | None) -> Launch:
    """Fill the layer's routing from contiguous `indices [T, K]`, and int32 `zeros` with zeros."""
    assert layer.offsets is not None
    slots, experts = indices.shape[0] * indices.shape[1], layer.offsets.shape[0] - 1
    turns = _BATCH * max(-(-slots // (32 * _MOST_WARPS * _BATCH)), 1)
    routing = layer.offsets.address, layer.slot_of_row.address, layer.row_of_slot.address
    words = (indices.address, slots, experts, *routing, *((zeros.address, zeros.shape[0]) if zeros else (0, 0)), turns)
    source = source_of(Path(__file__).with_suffix(".cu"), {"Index": indices.dtype, "ARGUMENT_WORDS": len(words)})
    return Launch(source, experts + 1, 32 * max(-(-slots // (32 * turns)), 1), 8 * _MOST_WARPS, (), words)
