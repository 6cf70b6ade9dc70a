"""`select_topk` and `select_pools`, costed from the selector's tuning table, or else from its tiles."""

import math

from sparsemesh.core.devices import GPU, TYPICAL_GPUS
from sparsemesh.selection.configs import SelectShape, bucket_of
from sparsemesh.selection.menu import SELECT, seconds_in_levels
from sparsemesh.sim.compute import roofline
from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context


def _nearest(shape: SelectShape, gpu: GPU) -> tuple[int, float] | None:
    """The rows that the table's nearest entry timed, and its seconds, stretched if it is for shorter rows."""
    row = SELECT.choose(shape, gpu).row
    if row is None or "levels" not in row["ms"]:
        return None
    return row["shape"]["rows"], row["ms"]["levels"] / 1e3 * max(1, shape.scores / row["shape"]["scores"])


def selection_seconds(shape: SelectShape, floor: float, context: Context) -> float:
    """The time is on the line from one row's to that of the nearest number of rows. `floor` is the roofline's."""
    device = context.device
    gpu = TYPICAL_GPUS[device.tables] if device.tables else None
    one, near = (gpu and _nearest(each, gpu) for each in (shape._replace(rows=1), shape))
    if not one or not near:
        if gpu and (config := SELECT.choose(shape, gpu).config).levels:
            context.note(f"no tuning table times selection on {device.name}, so its time is predicted from its tiles")
            return max(seconds_in_levels(config, shape, gpu.sms), floor)
        context.note(
            f"no tuning table times selection on {device.name}, so it is costed by its roofline, which is too fast"
        )
        return floor
    each_row = max(near[1] - one[1], 0) / max(near[0] - one[0], 1)
    return max(one[1] + (shape.rows - 1) * each_row, floor)


def _select(call: Call, context: Context) -> Charge | None:
    """None for a call that launches nothing."""
    plain, given = roofline.charge(call, context.device), call.named
    scores, k = given["scores"], given["k"]
    if plain is None or not (scores.numel() and k):
        return plain
    shape = SelectShape(math.prod(scores.shape[:-1]), bucket_of(scores.shape[-1]), k)
    return plain._replace(seconds=selection_seconds(shape, plain.seconds, context))


CHARGES: Charges = {"select": _select}
"""torch's own op of this name is a view, and is never charged."""
