"""The steps of one rank's share of an `ExpertParallel`. Its products are costed as `fused_moe`'s are."""

import numpy as np
from torch import Tensor

from sparsemesh.moe.configs import MoEShape
from sparsemesh.sim.compute.meter import unmetered
from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context, size_of
from sparsemesh.sim.compute.shapes import has_values
from sparsemesh.tools.moe.costs import Counts, Work, seconds_of


def _counts(call: Call, context: Context) -> Counts:
    """The rows of each expert in each wave."""
    (offsets, slot_of_row, _), waves = call.args[-8], call.args[-1][1]
    groups = offsets.shape[0] - 1
    if not has_values(offsets):
        context.note(
            "an ExpertParallel's routing is too large to follow, so a rank's rows are spread evenly over its experts"
        )
        return np.full((groups // waves, waves), slot_of_row.shape[0] // groups)
    with unmetered():
        counts: Counts = np.diff(offsets.numpy().astype(np.int64))
    return counts.reshape(-1, waves)


def _products(call: Call, counts: Counts, products: int, written: int, context: Context) -> Charge:
    down: Tensor = call.args[-7][2]
    work = Work(
        MoEShape._make([int(counts.sum()), *down.shape, down.element_size()]), products, written, is_whole=False
    )
    seconds = seconds_of(work, counts, call.name != "share_forward", context)
    return Charge(seconds, work.roofline(counts, context.device)[1])


def _halves(call: Call) -> int:
    gate_up, up, down = call.args[-7][:3]
    return 2 if up is not None else int(gate_up.shape[1] // down.shape[2])


def _forward(call: Call, context: Context) -> Charge:
    results, down = call.args[2], call.args[-7][2]
    charge = _products(call, _counts(call, context)[:, call.args[-1][0]], _halves(call) + 1, 0, context)
    return charge._replace(temporary=results.shape[0] * down.shape[2] * down.element_size())


def _backward(call: Call, context: Context) -> Charge:
    products = 1 + (call.args[5] is not None) * _halves(call)
    return _products(call, _counts(call, context)[:, call.args[-1][0]], products, 0, context)


def _parameters(call: Call, context: Context) -> Charge:
    first, second, last = call.args[6][:3]
    written = (first + second if call.args[-7][1] is not None else first * _halves(call)) + last
    return _products(call, _counts(call, context).sum(1), written, written, context)


def _sum(call: Call, context: Context) -> Charge:
    """It reads only the rows that its slots name."""
    rows, row_of_slot, _, out = call.args
    if has_values(row_of_slot):
        with unmetered():
            named = int((row_of_slot.numpy() >= 0).sum())
    else:  # Those of a large routing: as many as its part of all the slots would have.
        named = rows.shape[0] * size_of(row_of_slot) // max(row_of_slot.untyped_storage().nbytes(), 1)
    moved = named * rows.shape[1] * rows.element_size() + size_of(row_of_slot) + size_of(out)
    return Charge(context.device.launch + moved / context.device.memory_bandwidth, moved)


def _sort(call: Call, context: Context) -> Charge:
    """Three launches, of which two read the indices."""
    moved = 2 * size_of(call.args[0]) + sum(map(size_of, call.outputs))
    return Charge(3 * context.device.launch + moved / context.device.memory_bandwidth, moved)


CHARGES: Charges = {
    "share_forward": _forward,
    "share_backward": _backward,
    "share_parameters": _parameters,
    "share_sum": _sum,
    "share_sort": _sort,
}
