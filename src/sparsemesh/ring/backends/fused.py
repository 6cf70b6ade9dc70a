"""Blocks on torch's fused attention ops: cuDNN's where it can, and else flash. Their private names stay in this file.

Both give the natural log-sum-exp of the scaled scores, and their backward takes that of all blocks together.
"""

import math
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, is_flash_attention_available
from torch.nn.functional import pad

from sparsemesh.core.devices import gpu_of
from sparsemesh.core.graphs import is_capturing, keep_for_graphs, refuse_first_call
from sparsemesh.ring.blocks import OPEN
from sparsemesh.ring.problem import Problem

aten = torch.ops.aten
WIDEST = 256
_ALIGNMENT = 16
_NEEDY_WIDTHS = range(193, 225)
"""On GPUs with less shared memory than an A100, torch refuses flash's backward for these, but takes 256."""


def why_unfit(problem: Problem) -> str | None:
    """Why neither op takes a block, if so."""
    if not _has_ops(problem.q.device):
        return "torch's fused attention needs an NVIDIA GPU of sm_80 or newer"
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        return f"torch's fused attention takes bfloat16 and float16, not {problem.q.dtype}"
    if max(problem.k.shape[3], problem.v.shape[3]) > WIDEST:
        return f"torch's fused attention takes heads up to {WIDEST} wide"
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as `[batch, heads, rows]`. Both are contiguous."""
    batch, rows, heads, _ = problem.q.shape
    if inputs := _for_cudnn(problem):
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *inputs, None, True, 0.0, problem.right == 0, False, scale=problem.scale
        )
        return out.transpose(1, 2).contiguous(), lse.reshape(batch, heads, rows).contiguous()
    arguments, options = _flash_mask(problem)
    inputs = [_for_flash(each, problem) for each in problem.qkv]
    out, lse, *_ = aten._flash_attention_forward.default(*inputs, *arguments, False, **options)
    if problem.bounds:
        lse = lse.view(heads, batch, rows).transpose(0, 1)
    return _from_flash(out, problem.q.shape[:3], problem.v), lse.contiguous()


def backward(grad_out: Tensor, out: Tensor, lse: Tensor, problem: Problem) -> tuple[Tensor, ...]:
    """This block's part of the gradients of q, k and v. Without dropout, neither op reads its random state."""
    if inputs := _for_cudnn(problem):
        # torch finds a plan by the strides of q, k and v alone, so these three must be laid out the same every time.
        grad_out, out, lse = _dense(grad_out).transpose(1, 2), _dense(out).transpose(1, 2), _dense(lse[..., None])
        seed = lse.new_empty((), dtype=torch.int64)
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            grad_out, *inputs, out, lse, seed, seed, None, None, None, problem.q.shape[1], problem.k.shape[1],
            0.0, problem.right == 0, scale=problem.scale,
        )  # fmt: skip
        return tuple(grad.transpose(1, 2).contiguous() for grad in grads)
    arguments, options = _flash_mask(problem)
    tensors = [_for_flash(each, problem) for each in (grad_out, *problem.qkv, out)]
    # Flash ignores this one's strides.
    lse = _dense(lse.transpose(0, 1).flatten(1) if problem.bounds else lse)
    state = lse.new_empty(2, dtype=torch.uint64)
    grads = aten._flash_attention_backward.default(*tensors, lse, *arguments, state, state, **options)
    return tuple(_from_flash(grad, like.shape[:3], like) for grad, like in zip(grads, problem.qkv, strict=True))


def _has_ops(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and is_flash_attention_available() and gpu_of(device).arch >= 80


def _for_cudnn(problem: Problem) -> list[Tensor] | None:
    """q, k and v with their heads first, if cuDNN takes the block. Its backward is not deterministic."""
    if not problem.suits_cudnn or torch.are_deterministic_algorithms_enabled():
        return None
    q, k, v = (_dense(each).transpose(1, 2) for each in problem.qkv)
    is_able = can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, problem.right == 0, q.shape[1] != k.shape[1]))
    return [q, k, v] if is_able else None


def _dense(x: Tensor) -> Tensor:
    """Aligned, with strides that follow from the shape. A slice's stride over a batch of one would cost a new plan."""
    if not x.is_contiguous() or x.data_ptr() % _ALIGNMENT:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(-1).view(x.shape) if 1 in x.shape else x


def _for_flash(x: Tensor, problem: Problem) -> Tensor:
    """Flash has one width, a multiple of 8, and zeros change no score. It takes strides, so no KV cache is copied."""
    width = -(-max(problem.k.shape[3], problem.v.shape[3]) // 8) * 8
    if width in _NEEDY_WIDTHS and gpu_of(x.device).arch not in (80, 90):
        width = WIDEST
    if x.shape[3] < width:
        x = pad(x, (0, width - x.shape[3]))
    *outer, inner = x.stride()
    if inner != 1 or x.data_ptr() % _ALIGNMENT or math.gcd(8, *outer) < 8:
        x = _dense(x)
    return x.flatten(0, 1) if problem.bounds else x


def _from_flash(x: Tensor, leading: torch.Size, like: Tensor) -> Tensor:
    x = x if x.dim() == 4 else x.reshape(*leading, -1)
    return (x if x.shape[3] == like.shape[3] else x[..., : like.shape[3]]).contiguous()


def _flash_mask(problem: Problem) -> tuple[tuple[object, ...], dict[str, object]]:
    """The arguments that both directions share, from `cum_seq_q` to `is_causal`, and the keywords."""
    (batch, rows), keys, starts = problem.q.shape[:2], problem.k.shape[1], None
    if problem.bounds:
        starts, rows = _documents(tuple(problem.bounds), batch, problem.q.device)
        if is_capturing(starts.device):
            keep_for_graphs(starts)
        # If it is told that no document has two tokens, flash takes a path for decoding, with another log-sum-exp.
        rows = keys = max(rows, 2)
    is_causal = (problem.left, problem.right) == (OPEN, 0)
    options = {"scale": problem.scale, "window_size_left": problem.left, "window_size_right": problem.right}
    return (starts, starts, rows, keys, 0.0, is_causal), dict(options)


@lru_cache(maxsize=256)
def _documents(bounds: tuple[int, ...], batch: int, device: torch.device) -> tuple[Tensor, int]:
    """Their starts, with the batch end to end, and the longest. The copy waits for the GPU, so layers share it."""
    refuse_first_call("ring_attention on these documents", device)
    starts = [row * bounds[-1] + start for row in range(batch) for start in bounds[:-1]]
    longest = max(stop - start for start, stop in pairwise(bounds))
    return torch.tensor([*starts, batch * bounds[-1]], dtype=torch.int32, device=device), longest
