"""The layer on one device, as two torch operators.

They are opaque to `torch.compile`, so whatever depends on the token count (the config) or should not be kept
(autocast's copies) happens inside them. Forward's `backward_config` is for its autograd rule, in `autograd`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.operators import define_operator
from sparsemesh.moe import dispatch, passes
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.problem import Routing, gradients_of, in_places, new_gradients, new_routing
from sparsemesh.moe.weights import SCHEMA, new_gradient, unflatten


def _cast(x: Any, dtype: torch.dtype) -> Any:
    """Quicker than `Tensor.to` where there is nothing to do."""
    return x if x is None or x.dtype == dtype else x.to(dtype)


def run_forward(
    x: Tensor, indices: Tensor, weights: Tensor, config: Sequence[int], backward_config: Sequence[int],
    dtype: torch.dtype, keep: bool, *flat: Any, is_fake: bool = False, later: list[Callable[[], None]] | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`moe_forward`. Given `later`, it leaves there the work that only fills `out`, for the caller to run or drop."""
    experts, slots = unflatten(*flat), indices.numel()
    pre = x.new_empty(slots if keep else 0, experts.kept_width, dtype=dtype)
    routing = new_routing(indices, experts.sizes[0], slots)
    if is_fake or slots == 0:
        routing.offsets.zero_()
        return x.new_zeros(x.shape, dtype=dtype), pre, *routing
    experts, inputs = experts.to(dtype), (_cast(x, dtype), indices, weights.contiguous())
    if later is None:
        kept = pre if keep else None
        out = dispatch.run(FORWARD, lambda on: passes.sorted_forward(on, *inputs, kept), experts, routing, config)
    else:
        out = x.new_empty(*x.shape, dtype=dtype)
        rest, experts = dispatch.run(
            FORWARD, lambda on: passes.first_half(on, *inputs, pre, out), experts, routing, config
        )
        later.append(partial(dispatch.run, FORWARD, rest, experts, routing, config))
    return out, pre, *routing


def _backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, pre: Tensor,
    offsets: Tensor, slot_of_row: Tensor, row_of_slot: Tensor,
    config: Sequence[int], x_dtype: torch.dtype, wanted: Sequence[bool], *flat: Any, is_fake: bool = False,
) -> list[Tensor]:  # fmt: skip
    experts, dtype = unflatten(*flat), pre.dtype
    needed = gradients_of(experts, *wanted)
    buffers = [grad_out.new_empty(*grad_out.shape, dtype=x_dtype)] if needed.x else []
    buffers += [new_gradient(weights)] if needed.weights else []
    buffers += new_gradients(experts, needed.experts)
    if is_fake:
        return buffers
    if pre.shape[0] == 0:
        return [buffer.zero_() for buffer in buffers]
    # Only x's gradient reads the first matrix's values.
    casts_all = needed.x or experts.columns is not None
    experts = experts.to(dtype) if casts_all else experts._replace(down=experts.down.to(dtype))
    grads = gradients_of(experts, *in_places(buffers, needed))
    arguments = (grad_out, _cast(x, dtype), weights.contiguous(), pre, grads, needed)
    routing = Routing(offsets, slot_of_row, row_of_slot)
    dispatch.run(BACKWARD, lambda on: passes.backward(on, *arguments), experts, routing, config, grads=grads.experts)
    return buffers


moe_forward = define_operator(
    "moe_forward(Tensor x, Tensor indices, Tensor weights, int[] config, int[] backward_config, ScalarType dtype,"
    f" bool keep, {SCHEMA}) -> (Tensor out, Tensor pre, Tensor offsets, Tensor slot_of_row, Tensor row_of_slot)",
    run_forward,
    lambda *arguments: run_forward(*arguments, is_fake=True),
)
moe_backward = define_operator(
    "moe_backward(Tensor grad_out, Tensor? x, Tensor weights, Tensor pre, Tensor offsets, Tensor slot_of_row,"
    f" Tensor row_of_slot, int[] config, ScalarType x_dtype, bool[] needed, {SCHEMA}) -> Tensor[]",
    _backward,
    lambda *arguments: _backward(*arguments, is_fake=True),
)
