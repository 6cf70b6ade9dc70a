"""`fused_moe`, costed as its GPU kernels: the nearest row of the tuning table, scaled by the ratio of two rooflines."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context
from sparsemesh.sim.compute.shapes import has_values
from sparsemesh.sim.mesh.topology import Device
from sparsemesh.tuning.lookup import Op

_LAUNCHES = 5
_WITHOUT_A_TABLE = 1.15
"""The time over the roofline that the H100's tables typically have."""

Counts = NDArray[np.int64]


class Work(NamedTuple):
    """The work of one call, in products as large as `down`."""

    shape: MoEShape
    products: int
    """Each reads or writes one matrix of every expert that has rows."""
    written: int = 0
    """Those that are gradients of matrices, which an expert with no rows gets too."""
    is_whole: bool = True
    """A whole pass also sorts the slots, and sums each token's rows."""

    def roofline(self, counts: Counts, device: Device) -> tuple[float, int]:
        """The seconds and the bytes. An expert with few rows waits for its matrices, however busy the others are."""
        _, _, width, inner, element_size = self.shape
        rate = device.matmul_16bit if element_size == 2 else device.matmul_32bit
        matrices = np.where(counts > 0, self.products, self.written) * width * inner * element_size
        experts = np.maximum(2 * self.products * counts * (width * inner / rate), matrices / device.memory_bandwidth)
        combine, launches = (int(counts.sum()) * width * element_size, _LAUNCHES) if self.is_whole else (0, 3)
        seconds = launches * device.launch + float(experts.sum()) + combine / device.memory_bandwidth
        return seconds, int(matrices.sum()) + combine


def _whole_pass(shape: MoEShape, backward: bool) -> Work:
    """What the tuner times: a gated layer, with every gradient."""
    return Work(shape, 6, 3) if backward else Work(shape, 3)


def seconds_of(work: Work, counts: Counts, backward: bool, context: Context) -> float:
    """Its roofline, times what the nearest row of the table takes over its own."""
    device = context.device
    op: Op[Any, Any] = BACKWARD if backward else FORWARD
    row = op.choose(work.shape, TYPICAL_GPUS[device.tables]).row if device.tables and work.shape.rows else None
    seconds = work.roofline(counts, device)[0]
    if row is None or "even" not in row["ms"]:
        context.note(f"no tuning table times this fused_moe on {device.name}, so it is costed by its roofline")
        return _WITHOUT_A_TABLE * seconds
    timed = MoEShape(**row["shape"])
    even = np.random.default_rng(0).multinomial(timed.rows, np.full(timed.experts, 1 / timed.experts))
    return float(seconds * row["ms"]["even"] / 1e3 / _whole_pass(timed, backward).roofline(even, device)[0])


def _count_rows(call: Call, context: Context) -> Counts:
    is_forward = call.name == "moe_forward"
    indices, experts = (call.args[1], call.args[5].shape[0]) if is_forward else (call.args[4], call.args[9].shape[0])
    is_known = is_forward and has_values(indices)
    with unmetered():
        routing = indices if is_known else context.draw(indices.shape[0], experts, min(indices.shape[1], experts))
        chosen = routing.numpy().ravel()
    return np.bincount(chosen[(chosen >= 0) & (chosen < experts)], minlength=experts)


def _counts(call: Call, context: Context) -> Counts:
    """Each expert's rows. Forward's travel to backward on the storage of `offsets`, which may have no values."""
    offsets: Any = (call.outputs if call.name == "moe_forward" else call.args)[2].untyped_storage()
    if not hasattr(offsets, "counts"):
        offsets.counts = _count_rows(call, context)
    counts: Counts = offsets.counts
    return counts


def _pass(call: Call, context: Context) -> Charge:
    """The temporaries are those of `moe.hopper.passes`."""
    device, counts = context.device, _counts(call, context)
    backward = call.name == "moe_backward"
    first = 7 if backward else 3
    gate_up, up, down = call.args[first : first + 3]
    pre: Tensor = call.args[1] if backward else call.outputs[1]
    slots = pre.shape[0] if backward else call.args[1].numel()
    (experts, width, inner), element_size = down.shape, pre.element_size()
    shape = MoEShape(int(counts.sum()), experts, width, inner, element_size)
    halves = pre.shape[1] // inner
    if backward:
        x, _, first_matrix, second_matrix, last_matrix, first_bias, _ = call.args[-1]
        written = (first_matrix + second_matrix if up is not None else first_matrix * halves) + last_matrix
        work = Work(shape, 1 + x * halves + written, written)
        columns = (x or first_matrix or second_matrix or first_bias) * halves * inner + last_matrix * inner + x * width
    else:
        work, columns = Work(shape, halves + 1), inner + width
    casts = sum(each.numel() for each in (gate_up, up, down) if each is not None and each.dtype != pre.dtype)
    seconds = seconds_of(work, counts, backward, context)
    casting = casts * (gate_up.element_size() + element_size)
    moved = work.roofline(counts, device)[1] + casting
    return Charge(seconds + casting / device.memory_bandwidth, moved, (slots * columns + casts) * element_size)


CHARGES: Charges = {"moe_forward": _pass, "moe_backward": _pass}
