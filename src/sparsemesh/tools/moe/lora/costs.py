"""What LoRA adds to a pass: steps of K in the wide GEMMs, and thin GEMMs and copies, which memory bounds."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from sparsemesh.moe.weights import Experts
from sparsemesh.sim.compute.roofline import Charge, size_of
from sparsemesh.sim.mesh.topology import Device

# The model's constants. The three rates are multiples of the device's memory bandwidth.
ROWS_RATE = 0.8
"""Of a thin GEMM whose wide operand comes from HBM."""
GATHERED_RATE = 1.5
"""Of one that gathers tokens. It reads each token K times, all but the first from L2."""
COPY_RATE = 0.6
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


def _thin_gemms(experts: Experts[Tensor], steps: Steps) -> Iterator[tuple[Tensor, int, bool]]:
    """For each, the factor that it reads or whose gradient it writes, its wide operand's columns, and if gathered."""
    gate_up, down, (_, width, inner), learning = experts.gate_up, experts.down, experts.sizes, steps.learning
    gemms = [
        (gate_up.a, width, True),
        (gate_up.b, experts.pre_width, False),
        (down.a, inner, False),
        (down.b, width, True),
    ]
    counts = [1, 0, 1, 0]
    if learning is not None:
        gradients = learning.gate_up.a, learning.gate_up.b, learning.down.a, learning.down.b
        shrinks = False, steps.through_gate_up, False, steps.through_down
        counts = [bool(gradient) + shrink for gradient, shrink in zip(gradients, shrinks, strict=True)]
    for (factor, columns, is_gathered), count in zip(gemms, counts, strict=True):
        if factor is not None:
            yield from [(factor, columns, is_gathered)] * count


def _copies(experts: Experts[Tensor], steps: Steps, element_size: int) -> Iterator[tuple[int, int]]:
    """The bytes of each factor or gradient that is laid out anew, and those of its temporary."""
    uses = (steps.to_x, steps.through_gate_up), (steps.through_down, steps.through_down)
    learning = steps.learning
    gradients = [(None, None)] * 2 if learning is None else [(of.a, of.b) for of in (learning.gate_up, learning.down)]
    for matrix, used, learns in zip((experts.gate_up, experts.down), uses, gradients, strict=True):
        for factor, is_used, has_gradient in zip((matrix.a, matrix.b_transposed), used, learns, strict=True):
            if factor is None:
                continue
            (count, rank, columns), is_scattered = factor.shape, 1 not in factor.stride()[1:]
            if is_used and (is_scattered or factor.element_size() != element_size or rank != matrix.padded_rank):
                yield size_of(factor), count * matrix.padded_rank * columns * element_size
            if has_gradient and is_scattered:
                yield size_of(factor), size_of(factor)


def thin_charge(experts: Experts[Tensor], steps: Steps, rows: int, element_size: int, device: Device) -> Charge:
    """The thin GEMMs and the copies, each with its launch."""
    if experts.scales is None:
        return Charge(0, 0)
    seconds, moved, temporary = device.launch, 0, 0  # That launch makes the thin GEMMs' schedule.
    flops = device.matmul_16bit if element_size == 2 else device.matmul_32bit
    for factor, columns, is_gathered in _thin_gemms(experts, steps):
        rank = factor.numel() // (len(factor) * columns)
        wide, thin = rows * columns * element_size, (rows * rank + factor.numel()) * element_size
        reading = (wide / (GATHERED_RATE if is_gathered else ROWS_RATE) + thin / ROWS_RATE) / device.memory_bandwidth
        seconds += device.launch + max(reading, 2 * rows * columns * rank / flops)
        moved += wide + thin
    for given, made in _copies(experts, steps, element_size):
        seconds += device.launch + (given + made) / (COPY_RATE * device.memory_bandwidth)
        moved, temporary = moved + given + made, temporary + made
    return Charge(seconds, moved, temporary)
