"""What LoRA adds to a pass: steps of K in the wide GEMMs, and thin GEMMs and copies, which memory bounds."""

from typing import NamedTuple, TypeVar

from torch import Tensor

from sparsemesh.moe.weights import Experts
from sparsemesh.sim.compute.roofline import Charge, size_of
from sparsemesh.sim.mesh.topology import Device

T = TypeVar("T")

# The model's constants. The three rates are multiples of the device's memory bandwidth.
ROWS_RATE = 0.8
"""Of a thin GEMM whose wide operand comes from HBM."""
GATHERED_RATE = 1.5
"""Of one that gathers tokens. It reads each token K times, all but the first from L2."""
COPY_RATE = 0.75
"""Of casting and transposing a factor, or its gradient."""
K_STEP = 16
"""A wide GEMM's K grows by the rank, rounded up to a multiple of this."""


class Steps(NamedTuple):
    """Those of a backward. Under expert parallelism the chunks have the first three, and a last call the gradients."""

    through_down: bool
    through_gate_up: bool
    """As far as the gradient of its low-rank values."""
    to_x: bool
    learning: Experts[bool] | None
    """None stands for forward."""


FORWARD = Steps(True, True, True, None)


def wide_share(experts: Experts[Tensor], steps: Steps) -> float:
    """The extra steps of K, in GEMMs as large as `down`."""
    _, width, inner = experts.sizes
    first, second = (-(-each.padded_rank // K_STEP) * K_STEP for each in (experts.gate_up, experts.down))
    if steps.learning is None:
        return (first * experts.pre_width + second * width) / (width * inner)
    return (steps.to_x * first * width + steps.through_down * second * inner) / (width * inner)


def _factors(experts: Experts[T]) -> tuple[T | None, ...]:
    return experts.gate_up.a, experts.gate_up.b, experts.down.a, experts.down.b


def thin_charge(experts: Experts[Tensor], steps: Steps, rows: int, element_size: int, device: Device) -> Charge:
    """The thin GEMMs and the copies.

    A GEMM down to the rank has a launch of its own. The casts share one, as do the gradients, and their copies.
    """
    (_, width, inner), learning = experts.sizes, steps.learning
    shrinks = (
        (True, False, True, False) if learning is None else (False, steps.through_gate_up, False, steps.through_down)
    )
    gradients = (None,) * 4 if learning is None else _factors(learning)
    # For each factor, the wide operand of both its GEMMs.
    operands = (width, GATHERED_RATE), (experts.pre_width, ROWS_RATE), (inner, ROWS_RATE), (width, GATHERED_RATE)
    flops = device.matmul_16bit if element_size == 2 else device.matmul_32bit
    seconds, moved, copied, temporary, launches = 0.0, 0, 0, 0, set[object]()
    for at, (factor, (columns, rate)) in enumerate(zip(_factors(experts), operands, strict=True)):
        if factor is None:
            continue
        rank, is_scattered = (experts.gate_up, experts.down)[at // 2].padded_rank, 1 not in factor.stride()[1:]
        wide, dense = rows * columns * element_size, len(factor) * rank * columns * element_size
        thin = rows * rank * element_size + dense
        each = max((wide / rate + thin / ROWS_RATE) / device.memory_bandwidth, 2 * rows * columns * rank / flops)
        for launch in [at] * shrinks[at] + ["gradients"] * bool(gradients[at]):
            seconds, moved = seconds + each, moved + wide + thin
            launches.add(launch)
        is_ready = not is_scattered and (factor.element_size(), size_of(factor)) == (element_size, dense)
        if steps.through_down and not is_ready:
            copied, temporary = copied + size_of(factor) + dense, temporary + dense
            launches.add("casts")
        if gradients[at] and is_scattered:
            copied, temporary = copied + 2 * size_of(factor), temporary + size_of(factor)
            launches.add("copies")
    seconds += len(launches) * device.launch + copied / (COPY_RATE * device.memory_bandwidth)
    return Charge(seconds, moved + copied, temporary)
