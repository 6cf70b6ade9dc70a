"""The layer on one device, as torch operators.

They are opaque to `torch.compile`, so whatever depends on the token count (the config) or should not be kept
(autocast's copies) happens inside them. Forward's `backward_config` is for its autograd rule, in `autograd`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.operators import define_operator
from sparsemesh.core.replay.calls import replayed
from sparsemesh.moe import dispatch, passes
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.problem import Routing, gradients_of, in_places, new_gradients, new_routing
from sparsemesh.moe.weights import SCHEMA, Experts, new_gradient, unflatten
from sparsemesh.tuning.table import FOLDER_VARIABLE

replayed_forward = replayed(FORWARD.variable, FOLDER_VARIABLE)
replayed_backward = replayed(BACKWARD.variable, FOLDER_VARIABLE)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    """Quicker than `Tensor.to` where there is nothing to do."""
    return x if x is None or x.dtype == dtype else x.to(dtype)


def _cast_down(experts: Experts[Tensor], dtype: torch.dtype) -> Experts[Tensor]:
    """For steps that do not read the first matrix's values."""
    return experts.to(dtype) if experts.columns is not None else experts._replace(down=experts.down.to(dtype))


def _new_kept(x: Tensor, indices: Tensor, dtype: torch.dtype, keep: bool, experts: Experts[Tensor]) -> tuple[Any, ...]:
    slots = indices.numel()
    pre = x.new_empty(slots if keep else 0, experts.kept_width, dtype=dtype)
    return pre, new_routing(indices, experts.sizes[0], slots)


def _forward(
    x: Tensor, indices: Tensor, weights: Tensor, config: Sequence[int], backward_config: Sequence[int],
    dtype: torch.dtype, keep: bool, *flat: Any, is_fake: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    pre, routing = _new_kept(x, indices, dtype, keep, experts := unflatten(*flat))
    if is_fake or indices.numel() == 0:
        routing.offsets.zero_()
        return x.new_zeros(x.shape, dtype=dtype), pre, *routing
    arguments = _cast(x, dtype), indices, weights.contiguous(), pre if keep else None
    out = dispatch.run(FORWARD, lambda on: passes.sorted_forward(on, *arguments), experts.to(dtype), routing, config)
    return out, pre, *routing


@replayed_forward
def _first_half(x: Tensor, indices: Tensor, config: Sequence[int], dtype: torch.dtype, *flat: Any) -> Sequence[Tensor]:
    pre, routing = _new_kept(x, indices, dtype, True, experts := unflatten(*flat))
    arguments = _cast(x, dtype), indices, pre
    hidden = dispatch.run(FORWARD, lambda on: passes.first_half(on, *arguments), experts.to(dtype), routing, config)
    return hidden, pre, *routing


@replayed_forward
def _second_half(
    out: Tensor, weights: Tensor, config: Sequence[int], hidden: Tensor, pre: Tensor,
    offsets: Tensor, slot_of_row: Tensor, row_of_slot: Tensor, *flat: Any,
) -> Sequence[Tensor]:  # fmt: skip
    arguments, routing = (hidden, weights.contiguous(), pre, out), Routing(offsets, slot_of_row, row_of_slot)
    experts = _cast_down(unflatten(*flat), out.dtype)
    dispatch.run(FORWARD, lambda on: passes.second_half(on, *arguments), experts, routing, config)
    return ()


def forward_in_halves(
    later: list[Callable[[], object]], x: Tensor, indices: Tensor, weights: Tensor, config: Sequence[int],
    backward_config: Sequence[int], dtype: torch.dtype, keep: bool, *flat: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`moe_forward` with `keep`. It leaves in `later` the work that only fills `out`, for the caller to run or drop."""
    if indices.numel() == 0:
        return _forward(x, indices, weights, config, backward_config, dtype, keep, *flat)
    hidden, *kept = _first_half(x, indices, config, dtype, *flat)
    out = x.new_empty(*x.shape, dtype=dtype)
    later.append(partial(_second_half, out, weights, config, hidden, *kept, *flat))
    return out, *kept


def _recompute(*arguments: Any) -> tuple[Tensor, ...]:
    return forward_in_halves([], *arguments)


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
    experts = experts.to(dtype) if needed.x else _cast_down(experts, dtype)
    grads = gradients_of(experts, *in_places(buffers, needed))
    arguments = (grad_out, _cast(x, dtype), weights.contiguous(), pre, grads, needed)
    routing = Routing(offsets, slot_of_row, row_of_slot)
    dispatch.run(BACKWARD, lambda on: passes.backward(on, *arguments), experts, routing, config, grads=grads.experts)
    return buffers


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    return _forward(*arguments, is_fake=True)


_FORWARD_SCHEMA = (
    "(Tensor x, Tensor indices, Tensor weights, int[] config, int[] backward_config, ScalarType dtype, bool keep,"
    f" {SCHEMA}) -> (Tensor out, Tensor pre, Tensor offsets, Tensor slot_of_row, Tensor row_of_slot)"
)
run_forward = replayed_forward(_forward)
moe_forward = define_operator(f"moe_forward{_FORWARD_SCHEMA}", run_forward, _fake_forward)
moe_recompute = define_operator(f"moe_recompute{_FORWARD_SCHEMA}", _recompute, _fake_forward)
"""For a graph that reads all of `moe_forward`'s results but `out`, which this leaves without values."""
moe_backward = define_operator(
    "moe_backward(Tensor grad_out, Tensor? x, Tensor weights, Tensor pre, Tensor offsets, Tensor slot_of_row,"
    f" Tensor row_of_slot, int[] config, ScalarType x_dtype, bool[] needed, {SCHEMA}) -> Tensor[]",
    replayed_backward(_backward),
    lambda *arguments: _backward(*arguments, is_fake=True),
)
