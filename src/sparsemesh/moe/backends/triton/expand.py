"""LoRA's second half, as a term in the sums of a wide GEMM."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.moe.backends.triton.gemm import accumulate


@triton.jit
def _to_tf32(values):
    """Round to nearest, where the tensor cores would cut off."""
    if values.dtype != tl.float32:
        rounded = values.to(tl.float32)
    else:
        bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounded = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return rounded


@triton.jit
def accumulate_low(total, left, right, TF32: tl.constexpr):
    """TF32 serves float16's backward: it has as many digits, and float32's range."""
    if TF32:
        total = tl.dot(_to_tf32(left), _to_tf32(right), total, input_precision="tf32")
    else:
        total = accumulate(total, left, right)
    return total


class Expansion(NamedTuple):
    """The operands of `expand`."""

    low: Tensor
    stride: int
    factor: Tensor
    """Contiguous `[E, width, rank]`."""
    width: tl.constexpr
    rank: tl.constexpr
    tf32: tl.constexpr


def expansion(low: Tensor | None, factor: Tensor | None, dtype: torch.dtype) -> Expansion | None:
    """For `low` times the `factor` as it is `laid_out`, in a GEMM of `dtype`."""
    if low is None or factor is None:
        return None
    sizes = map(tl.constexpr, (factor.stride(0) // low.shape[1], low.shape[1], low.dtype != dtype))
    return Expansion(low, low.stride(0), factor, *sizes)


@triton.jit
def expand(total, lora, expert, start, end, columns, live):
    """Add LoRA's term to a tile of the rows from `start` on, and of those `columns` that are `live`."""
    if lora is not None:
        STEP: tl.constexpr = 16 if lora.rank % 32 or lora.low.dtype.element_ty == tl.float32 else 32
        rows, ranks = start + tl.arange(0, total.shape[0]), tl.arange(0, STEP)
        low = lora.low + rows.to(tl.int64)[:, None] * lora.stride + ranks[None, :]
        factor = lora.factor + (expert.to(tl.int64) * lora.width + columns)[None, :] * lora.rank + ranks[:, None]
        for first in tl.range(0, lora.rank, STEP, num_stages=1):
            left = tl.load(low + first, mask=(rows < end)[:, None], other=0.0)
            total = accumulate_low(total, left, tl.load(factor + first, mask=live[None, :], other=0.0), lora.tf32)
    return total
