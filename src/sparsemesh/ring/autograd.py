"""What is kept between the two passes: the shard's inputs, its output and its log-sum-exp, but no other rank's tile."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.arguments import refuse_create_graph
from sparsemesh.ring import passes
from sparsemesh.ring.schedule import Step
from sparsemesh.ring.wire import Wire


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *ring: Any) -> Tensor:
        out, lse = passes.forward(q, k, v, *ring)
        ctx.ring = ring
        ctx.save_for_backward(out, lse, q, k, v)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("ring_attention")
        return *passes.backward(grad_out.contiguous(), *ctx.saved_tensors, *ctx.ring), None, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, steps: list[Step], wire: Wire, scale: float) -> Tensor:
    """From checked inputs. They are made contiguous once here, and not by every block and message."""
    run: Any = _RingAttention.apply
    out: Tensor = run(q.contiguous(), k.contiguous(), v.contiguous(), steps, wire, scale)
    return out
