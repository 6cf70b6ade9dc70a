"""Which of torch's CUDA kernels an op takes, and what that costs beyond one pass over its tensors.

Costs are in bytes: those that a plain copy would move in the same time. They were measured on the H100, by
`benchmarks/simulator_step.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# For each element.
_INDEXED = {2: 3.7, 4: 2.3}
"""By its size, in a kernel that finds and loads it by itself, and not as part of a vector."""
_TRANSPOSED = 17
"""The same, where neighbouring threads read far apart."""
_REDUCED = 1.5
_SELECTED = 160
"""In topk, which gives each short row a block of its own."""

_MANY_TENSORS = 0.3
"""As a share of its bytes. An op on a list of tensors launches too few blocks at a time to keep the GPU full."""
_UNALIGNED = {1: 0.18, 2: 0.4, 4: 0.4}
"""The share of its rate that a 16-bit GEMM keeps, by what its rows' lengths are multiples of, if not of 8."""

_COPIES = {"copy_", "_to_copy", "clone"}
_HALVES = (torch.bfloat16, torch.float16)
_ROW_IN_SHARED_MEMORY = 48 * 2**10
_SHORT_ROW = 1024


class Call(NamedTuple):
    """An op that has run."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    is_pointwise: bool = False

    @property
    def named(self) -> dict[str, Any]:
        """For an operator of ours: its arguments, and those of its results that have names, as its schema has them."""
        schema = getattr(torch.ops.sparsemesh, self.name).default._schema
        pairs = *zip(schema.returns, self.outputs, strict=False), *zip(schema.arguments, self.args, strict=False)
        return {each.name: value for each, value in pairs if each.name}


def _layout(tensor: Tensor) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_dense(layout: list[tuple[int, int]]) -> bool:
    return 1 + sum((size - 1) * stride for size, stride in layout) == math.prod(size for size, _ in layout)


def _indexed(count: int, *tensors: Tensor) -> float:
    return count * _INDEXED[2 if min(each.element_size() for each in tensors) <= 2 else 4]


def _is_transposed(tensor: Tensor, out: Tensor) -> bool:
    """Whether what lies side by side in the result lies further apart than a memory sector's 32 bytes."""
    sides = zip(reversed(out.shape), reversed(out.stride()), reversed(tensor.stride()), strict=False)
    steps = (step for size, out_step, step in sides if size > 1 and out_step == 1)
    return tensor.shape == out.shape and next(steps, 0) * tensor.element_size() > 32


def _elementwise(call: Call) -> float:
    """Vectors need operands that lie alike, without gaps, in one dtype. Rounding float32 has a kernel of its own."""
    out, operands = call.outputs[0], [each for each in call.inputs if each.dim()]
    layout, dtypes = _layout(out), {each.dtype for each in (out, *operands)}
    if call.name in _COPIES:
        casts = len(dtypes) > 1 and not (out.dtype in _HALVES and dtypes == {out.dtype, torch.float32})
    else:
        casts = len(dtypes - {torch.bool}) > 1
    if not casts and _is_dense(layout) and all(_layout(each) == layout for each in operands):
        return 0
    if any(_is_transposed(each, out) for each in operands):
        return _TRANSPOSED * out.numel()
    return _indexed(out.numel(), out, *operands)


def _join(call: Call) -> float:
    return 0 if all(each.is_contiguous() for each in call.inputs) else _indexed(call.outputs[0].numel(), *call.outputs)


def _zeros_and_a_part(call: Call) -> float:
    """It fills the whole, and then copies with strides."""
    part = call.inputs[0]
    return part.nbytes + _indexed(part.numel(), part)


def _reduction(call: Call) -> float:
    return _REDUCED * call.inputs[0].numel()


def _topk(call: Call) -> float:
    scores = call.inputs[0]
    row = scores.shape[call.args[2] if len(call.args) > 2 else -1] if scores.dim() else 1
    return (row <= _SHORT_ROW) * _SELECTED * scores.numel()


def _softmax(call: Call) -> float:
    """A long row is read again: forward for its sum and to be written, and backward to be written."""
    first, backward = call.inputs[0], "backward" in call.name
    row = first.shape[call.args[1 + backward]] * first.element_size() if first.dim() else 0
    return (row > _ROW_IN_SHARED_MEMORY) * (1 if backward else 2) * first.nbytes


_BY_NAME: dict[str, Callable[[Call], float]] = {
    **dict.fromkeys(_COPIES, _elementwise),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "linalg_vector_norm"), _reduction),
    "topk": _topk,
    **dict.fromkeys(("cat", "stack"), _join),
    **dict.fromkeys(("slice_backward", "select_backward"), _zeros_and_a_part),
    **dict.fromkeys(("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"), _softmax),
}


def extra_bytes(call: Call, moved: int) -> float:
    """Beyond those that it `moved`. Zero for an op that runs as fast as a copy, or that is not known."""
    if call.name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return _MANY_TENSORS * moved
    extra = _BY_NAME.get(call.name, _elementwise if call.is_pointwise else None)
    return extra(call) if extra and call.inputs and call.outputs else 0


def gemm_efficiency(*matrices: Tensor) -> float:
    """As a fraction of the device's rate. cuBLAS has fast kernels only for rows that start at multiples of 16 bytes."""
    if matrices[0].element_size() != 2 or any(each.dim() < 2 for each in matrices):
        return 1
    return _UNALIGNED.get(math.gcd(8, *(max(each.stride()[-2:]) for each in matrices)), 1)
