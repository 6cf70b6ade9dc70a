"""What is kept between a transport's two passes. All of it is autograd's to free, to offload or to recompute."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from sparsemesh.core.arguments import refuse_create_graph
from sparsemesh.core.autograd_state import refuse_batched, refuse_transforms
from sparsemesh.moe.api import flattened, shaped_like
from sparsemesh.moe.configs import MoEConfig, to_numbers
from sparsemesh.moe.operators import spread_out
from sparsemesh.moe.parallel.call import Call, Needed
from sparsemesh.moe.problem import Experts


class Transport(Protocol):
    """A way to take tokens to their experts and back."""

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, parameters: Sequence[Any], call: Call
    ) -> tuple[Tensor, list[Any], Any]:
        """The output, and the tensors and the note that `backward` takes."""

    def backward(
        self, grad_out: Tensor, kept: Sequence[Any], note: Any, parameters: Sequence[Any], call: Call, /
    ) -> list[Tensor]:
        """The gradients that are needed, in the order of `Needed`."""

    def refuse(self, device: torch.device) -> None:
        """Tell the other ranks that this one will raise instead of making the call."""


class _ExpertParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, transport: Transport, call: Call, indices: Tensor, x: Tensor, weights: Tensor,
        gate_up: Tensor, up: Tensor | None, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    ) -> Tensor:  # fmt: skip
        parameters = (gate_up, up, down, gate_up_bias, down_bias)
        out, kept, note = transport.forward(x, indices, weights, parameters, call)
        ctx.transport, ctx.call, ctx.note = transport, call, note
        ctx.save_for_backward(*parameters, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("ExpertParallel")
        refuse_batched("ExpertParallel", grad_out)
        saved = ctx.saved_tensors
        grads = ctx.transport.backward(grad_out, saved[5:], ctx.note, saved[:5], ctx.call)
        return None, None, None, *spread_out(grads, ctx.call.needed)


def apply(
    transport: Transport, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, config: MoEConfig | None,
    dtype: torch.dtype, divisor: int = 1,
) -> Tensor:  # fmt: skip
    """Run the layer on checked inputs, computing in `dtype`."""
    parameters = experts.parameters
    refuse_transforms("ExpertParallel", (x, weights, *parameters))
    learning = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weights, *parameters)]
    forward, backward = ([], []) if config is None else (to_numbers(config.forward), to_numbers(config.backward))
    call = Call(experts.function, forward, backward, dtype, x.dtype, weights.dtype, Needed(*learning), divisor)
    rows, indices, weights = flattened(x, indices, weights)
    if any(learning):
        out = _ExpertParallel.apply(transport, call, indices, rows, weights, *parameters)  # type: ignore[no-untyped-call]
    else:
        with torch.no_grad():
            out = transport.forward(rows, indices, weights, parameters, call)[0]
    return shaped_like(x, out)
