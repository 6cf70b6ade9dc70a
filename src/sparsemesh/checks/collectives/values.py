"""The values that ranks send. Each is a function of its contract, source, destination and position.

So any rank can work out what any other sent, without communication, and no two chunks are alike.
"""

from enum import StrEnum
from math import log
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

EVERYONE = 99_999
"""The destination of what is meant for every rank."""
NOBODY = 99_998
"""The source of what a buffer holds before it receives."""

# Up to here, a dtype holds every whole number. So no partial result is rounded, in whatever order a backend works.
_EXACT_UP_TO = {
    torch.bfloat16: 2**8,
    torch.float16: 2**11,
    torch.float32: 2**24,
    torch.int32: 2**31 - 1,
    torch.int64: 2**62,
    torch.uint8: 2**8 - 1,
}
DTYPES = tuple(_EXACT_UP_TO)
_EXPONENT_BITS = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F80_0000}


class Op(StrEnum):
    """A reduction, by its name in `ReduceOp`."""

    sum = "sum"
    max = "max"
    min = "min"
    product = "product"
    avg = "avg"


class Chunk(NamedTuple):
    """A run of values from one rank to another."""

    serial: int
    """The contract's number, so that data left over from an earlier one is wrong."""
    source: int
    destination: int
    length: int
    start: int = 0

    def positions(self) -> Array:
        """Each value's place in the run."""
        return np.arange(self.start, self.start + self.length, dtype=np.int64)

    def label(self) -> int:
        """In decimal: the serial, five digits of source, five of destination, and six zeros for a position."""
        return ((self.serial * 10**5 + self.source) * 10**5 + self.destination) * 10**6

    def hashes(self) -> Array:
        """64 well-mixed bits for each value, by SplitMix64's steps."""
        bits: Array = self.positions().view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self.label())
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(31)
        return bits


def as_bytes(values: torch.Tensor) -> bytes:
    """The bits of a tensor on the CPU."""
    return values.contiguous().flatten().view(torch.uint8).numpy().tobytes() if values.numel() else b""


def pattern(chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
    """Values to move. In int64 their digits can be read; in narrower dtypes they are hashed bits, all finite."""
    if dtype == torch.int64:
        return torch.from_numpy(chunk.label() + chunk.positions())
    bits = chunk.hashes().astype(f"i{dtype.itemsize}")
    if exponent := _EXPONENT_BITS.get(dtype):
        bits[bits & exponent == exponent] ^= exponent
    return torch.from_numpy(bits).view(dtype)


def operands(chunk: Chunk, dtype: torch.dtype, op: Op, place: int, ranks: int) -> torch.Tensor:
    """The term of the rank at `place` in a reduction over `ranks`. Within `ranks` positions, every term matters."""
    limit, bits = _EXACT_UP_TO[dtype], chunk.hashes()
    draw = (bits >> np.uint64(1)).view(np.int64)
    sign = 1 - 2 * (bits.view(np.int64) & 1) if dtype.is_signed else 1
    # Ranks take turns to come first. Where a dtype is too narrow for all of them, only the first few take part.
    turn = (place - chunk.positions()) % ranks
    if op == Op.sum:
        takers = min(ranks, limit // 4)
        values = np.where(turn < takers, sign * (1 + draw % (limit // takers)), 0)
    elif op == Op.product:
        values = np.where(turn < int(log(limit, 3)), sign * (2 + draw % 2), 1)
    elif op == Op.avg:
        # NCCL divides before it adds, and others after. Powers of two times the divisor's odd part suit both.
        odd = ranks // (ranks & -ranks)
        values = np.where(turn < max(1, limit // (4 * odd)), odd * 2 ** (draw % 3) / 8, 0)
    else:
        half = limit // 2
        values = draw % half + half * ((turn == 0) == (op == Op.max)) - half * dtype.is_signed
    return torch.from_numpy(values).to(dtype)


def combine(op: Op, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """One step of a reduction, in 64 bits. An average is a sum until its last step."""
    step = {Op.max: torch.maximum, Op.min: torch.minimum, Op.product: torch.mul}.get(op, torch.add)
    wide = torch.float64 if left.is_floating_point() else torch.int64
    return step(left.to(wide), right.to(wide))
