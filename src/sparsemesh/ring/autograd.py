"""What is saved for backward: the shard's inputs, its output and its log-sum-exp, but no other rank's KV block."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import check_collective_backward
from sparsemesh.ring import passes
from sparsemesh.ring.comm import Communicator, Resume
from sparsemesh.ring.schedule import Step


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
        resume: Resume, steps: list[Step], comm: Communicator, scale: float,
    ) -> Tensor:  # fmt: skip
        out, lse = passes.forward(q, k, v, sinks, steps, comm, scale)
        ctx.resume, ctx.steps, ctx.comm, ctx.scale = resume, steps, comm, scale
        ctx.save_for_backward(out, lse, q, k, v, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        check_collective_backward("ring_attention", grad_out)
        # First, since a checkpoint may recompute here on one rank, and earlier on another.
        out, lse, q, k, v, sinks = ctx.saved_tensors
        ctx.resume()
        grads = passes.backward(grad_out.contiguous(), out, lse, q, k, v, ctx.steps, ctx.comm, ctx.scale)
        grad_sinks = passes.sink_gradient(grad_out, out, lse, sinks) if ctx.needs_input_grad[3] else None
        return *grads, grad_sinks, None, None, None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
    steps: list[Step], comm: Communicator, scale: float, resume: Resume,
) -> Tensor:  # fmt: skip
    """From checked inputs. They are made contiguous once here, and not by every block and message."""
    run: Any = _RingAttention.apply
    out: Tensor = run(q.contiguous(), k.contiguous(), v.contiguous(), sinks, resume, steps, comm, scale)
    return out
