"""Ring attention's blocks, costed as the fused op that a GPU would take, and the passes that merge their results."""

from sparsemesh.ring.blocks import OPEN
from sparsemesh.ring.problem import Problem
from sparsemesh.sim.compute.roofline import (
    ATTENTION_BACKWARD,
    Call,
    Charge,
    Charges,
    Context,
    attention_seconds,
    kernel_seconds,
    size_of,
)

FLASH_SHARE = 0.57
"""The rate of torch's flash op, as a share of cuDNN's. Measured on the H100."""


def _pairs(rows: int, keys: int, left: int, right: int) -> int:
    """A band is its rectangle less two corners."""
    corners = (0 if side == OPEN else max(size - 1 - side, 0) for side, size in ((left, keys), (right, rows)))
    return rows * keys - sum(corner * (corner + 1) // 2 for corner in corners)


def _block(call: Call, context: Context) -> Charge:
    device, given = context.device, call.named
    problem, is_backward = Problem(*(given[name] for name in Problem._fields)), call.name.endswith("backward")
    (batch, queries, heads, dim), value_dim = problem.q.shape, problem.v.shape[3]
    is_flash = problem.q.element_size() <= 2 and not problem.suits_cudnn
    share, widths = (FLASH_SHARE, 2 * max(dim, value_dim)) if is_flash else (1, dim + value_dim)
    pairs = sum(_pairs(len(rows), len(keys), problem.left, problem.right) for rows, keys in problem.pieces())
    forward = attention_seconds(device, problem.q.dtype, batch * heads * queries, batch * heads * pairs, widths) / share
    arithmetic = forward * (ATTENTION_BACKWARD if is_backward else 1)
    moved = sum(map(size_of, call.inputs + call.outputs))
    held = 4 * problem.q.numel() * is_backward  # Both ops sum the gradient of q in float32.
    return Charge(kernel_seconds(device, moved, arithmetic), moved, held)


def _merge(call: Call, context: Context) -> Charge:
    """Only some rows of each tensor are touched."""
    rows = call.named["rows"]
    moved = sum(size_of(each) * rows // each.shape[1 if each.dim() == 4 else 2] for each in call.inputs)
    return Charge(kernel_seconds(context.device, moved), moved)


CHARGES: Charges = {
    "ring_block_forward": _block,
    "ring_block_backward": _block,
    "ring_merge": _merge,
}
