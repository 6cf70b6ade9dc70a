"""What is saved for backward: the shard's inputs, its output and its log-sum-exp, but no other rank's KV block."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import refuse_create_graph
from sparsemesh.core.autograd_state import refuse_batched
from sparsemesh.ring import passes
from sparsemesh.ring.comm import Communicator, Resume
from sparsemesh.ring.schedule import Step


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, resume: Resume, steps: list[Step], comm: Communicator, scale: float
    ) -> Tensor:
        out, lse = passes.forward(q, k, v, steps, comm, scale)
        ctx.resume, ctx.steps, ctx.comm, ctx.scale = resume, steps, comm, scale
        ctx.save_for_backward(out, lse, q, k, v)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("ring_attention")
        refuse_batched("ring_attention", grad_out)
        # First, since a checkpoint may recompute here on one rank, and earlier on another.
        out, lse, q, k, v = ctx.saved_tensors
        ctx.resume()
        grads = passes.backward(grad_out.contiguous(), out, lse, q, k, v, ctx.steps, ctx.comm, ctx.scale)
        return *grads, None, None, None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, steps: list[Step], comm: Communicator, scale: float, resume: Resume
) -> Tensor:
    """From checked inputs. They are made contiguous once here, and not by every block and message."""
    run: Any = _RingAttention.apply
    out: Tensor = run(q.contiguous(), k.contiguous(), v.contiguous(), resume, steps, comm, scale)
    return out
