"""What is kept between the two passes: the shard's inputs, its output and its log-sum-exp, but no other rank's tile."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import refuse_create_graph
from sparsemesh.core.autograd_state import refuse_batched
from sparsemesh.ring import passes
from sparsemesh.ring.schedule import Step
from sparsemesh.ring.wire import Resume, Wire


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, resume: Resume, *ring: Any) -> Tensor:
        out, lse = passes.forward(q, k, v, *ring)
        ctx.resume, ctx.ring = resume, ring
        ctx.save_for_backward(out, lse, q, k, v)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("ring_attention")
        refuse_batched("ring_attention", grad_out)
        saved = ctx.saved_tensors  # First, since a checkpoint may recompute here on one rank, and earlier on another.
        ctx.resume()
        return *passes.backward(grad_out.contiguous(), *saved, *ctx.ring), None, None, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, steps: list[Step], wire: Wire, scale: float, resume: Resume) -> Tensor:
    """From checked inputs. They are made contiguous once here, and not by every block and message."""
    run: Any = _RingAttention.apply
    out: Tensor = run(q.contiguous(), k.contiguous(), v.contiguous(), resume, steps, wire, scale)
    return out
