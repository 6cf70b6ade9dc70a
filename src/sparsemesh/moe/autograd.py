"""The layer's one autograd rule. All that it keeps is autograd's to free, to offload or to recompute."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import may_stop_early, refuse_create_graph
from sparsemesh.core.operators import define_derivative
from sparsemesh.moe.operators import forward_in_halves, moe_backward, moe_forward, run_forward
from sparsemesh.moe.problem import Call, Gradients, Kept, in_places, kept_of
from sparsemesh.moe.weights import TENSORS, Experts, unflatten

_NAMES = "fused_moe", "sparsemesh.moe.reference.fused_moe"


class Passes(Protocol):
    """The two passes: on one device, or around a transport's dispatch and combine."""

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor], call: Call
    ) -> tuple[Tensor, Kept, Any]:
        """The output, and the tensors and the note that `backward` takes."""

    def check_backward(self, grad_out: Tensor) -> None:
        """Refuse a kind of backward that cannot be given."""

    def backward(self, grad_out: Tensor, kept: Kept, note: Any, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        """The gradients that are needed, in the order of `Gradients.flatten`."""


def find_needed(x: Tensor, weights: Tensor, experts: Experts[Tensor]) -> Gradients[bool]:
    """The gradients that backward will be asked for."""
    is_on = torch.is_grad_enabled()
    learning = experts.with_tensors([is_on and each is not None and each.requires_grad for each in experts.tensors])
    return Gradients(is_on and x.requires_grad, is_on and weights.requires_grad, learning)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, call: Call, indices: Tensor, x: Tensor, weights: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        out, kept, ctx.note = passes.forward(x, indices, weights, call.needed.experts.with_tensors(tensors), call)
        ctx.passes, ctx.call = passes, call
        ctx.save_for_backward(*tensors, *kept.flatten())
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        ctx.passes.check_backward(grad_out)
        saved, count, needed = ctx.saved_tensors, len(TENSORS), ctx.call.needed
        experts, (tokens, *rest) = needed.experts.with_tensors(saved[:count]), saved[count:]
        kept = kept_of(tokens, *[each.contiguous() for each in rest])  # A hook may have changed their strides.
        return None, None, None, *in_places(ctx.passes.backward(grad_out, kept, ctx.note, experts, ctx.call), needed)


def record(passes: Passes, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor], call: Call) -> Tensor:
    """Run forward, and put its backward in autograd's graph."""
    out: Tensor = _Layer.apply(passes, call, indices, x, weights, *experts.tensors)  # type: ignore[no-untyped-call]
    return out


class _OneDevice:
    """`compute` is `moe_forward` without its autograd rule."""

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute = compute
        self.other_results: list[Tensor] = []

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor], call: Call
    ) -> tuple[Tensor, Kept, None]:
        options = (call.forward_config, call.backward_config, call.dtype, True)
        out, *self.other_results = self._compute(x, indices, weights, *options, *experts.flatten())
        return out, kept_of(x if call.needed.need_tokens else None, weights, *self.other_results), None

    def check_backward(self, grad_out: Tensor) -> None:
        refuse_create_graph(*_NAMES)

    def backward(self, grad_out: Tensor, kept: Kept, note: None, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        options = (call.backward_config, call.x_dtype, call.needed.flatten())
        grads: list[Tensor] = moe_backward(grad_out, *kept.flatten(), *options, *experts.flatten())
        return grads


def _record_operator(
    compute: Callable[..., Any], x: Tensor, indices: Tensor, weights: Tensor, config: Sequence[int],
    backward_config: Sequence[int], dtype: torch.dtype, keep: bool, *flat: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Backward needs the pre-activation, so `keep` is overruled: a traced graph cannot know if it will be trained."""
    # A checkpoint stops recomputing once it has its last saved tensor. Where that is ours, `down` need never run.
    later: list[Callable[[], object]] = []
    if compute is run_forward and may_stop_early():
        compute = partial(forward_in_halves, later)
    passes, experts = _OneDevice(compute), unflatten(*flat)
    call = Call(config, backward_config, dtype, x.dtype, weights.dtype, find_needed(x, weights, experts))
    try:
        out = record(passes, x, indices, weights, experts, call)
        while later:
            with torch.no_grad():
                later.pop()()
        return out, *passes.other_results
    finally:  # The graph holds `passes`, and must hold tensors only as saved ones, however `record` ends.
        later.clear()
        passes.other_results = []


# The rule is on the operator, so that `vmap` and exported graphs get it too.
define_derivative(moe_forward, *_NAMES, _record_operator)
define_derivative(moe_backward, *_NAMES, lambda *_: refuse_create_graph(*_NAMES))
