"""Stand-ins for torch's cuDNN and flash ops, registered as their CPU kernels, so that calls meet the real schemas.

They have the checks, layouts and quirks of torch's C++ (`MHA.cpp`, `attention_backward.cu` and `flash_api.cpp`): what
is silently wrong there is wrong here, or fails an assertion.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import torch

NAN = float("nan")


def _check(*tensors):
    for each in tensors:
        assert each.dtype == tensors[0].dtype and each.dtype in (torch.float16, torch.bfloat16)  # noqa: PT018
        assert each.shape[-1] % 8 == 0 and 0 < each.shape[-1] <= 256 and each.stride(-1) == 1  # noqa: PT018
        assert each.data_ptr() % 16 == 0 and not any(stride % 8 for stride in each.stride()[:-1])  # noqa: PT018


def _scale(q, given):
    return q.shape[-1] ** -0.5 if given is None else given


def _scores(q, k, seen, scale):
    """Of `[..., heads, tokens, dim]`."""
    return (q.float() @ _repeated(k, q).mT * _scale(q, scale)).masked_fill(~seen, -torch.inf)


def _repeated(x, q):
    return x.float().repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _forward(q, k, v, seen, scale):
    scores = _scores(q, k, seen, scale)
    return scores.softmax(-1).to(q.dtype).float() @ _repeated(v, q), scores.logsumexp(-1)


def _backward(grad_out, q, k, v, out, lse, seen, scale):
    weights, grad_out = (_scores(q, k, seen, scale) - lse[..., None]).exp(), grad_out.float()
    of_scores = weights * (grad_out @ _repeated(v, q).mT - (grad_out * out).sum(-1, keepdim=True)) * _scale(q, scale)
    weights, of_scores = weights.to(q.dtype).float(), of_scores.to(q.dtype).float()
    of_k, of_v = (x.unflatten(-3, (k.shape[-3], -1)).sum(-3) for x in (of_scores.mT @ q.float(), weights.mT @ grad_out))
    return of_scores @ _repeated(k, q), of_k, of_v


class StandIns:
    def __init__(self):
        self.calls, self.plans, self.arch = Counter(), {}, 90

    def _cudnn_mask(self, q, k, v, is_causal, *others):
        """A plan is found by q, k and v alone, but has the strides of the other tensors built in."""
        _check(q, k, v)
        assert k.shape[2] > 1
        key = (is_causal, bool(others), q.dtype, *((each.shape, each.stride()) for each in (q, k, v)))
        strides = [each.stride() for each in others]
        assert self.plans.setdefault(key, strides) == strides
        self.calls["cudnn"] += 1
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
        return seen.tril() if is_causal else seen

    def cudnn(self, q, k, v, bias, with_lse, dropout=0.0, is_causal=False, debug=False, *, scale=None):
        assert (bias, with_lse, dropout, debug) == (None, True, 0, False)
        out, lse = _forward(q, k, v, self._cudnn_mask(q, k, v, is_causal), scale)
        in_layout_of_q = torch.empty_permuted(out.shape, q.dim_order(), dtype=q.dtype).copy_(out)
        seed = torch.empty((), dtype=torch.int64)
        return in_layout_of_q, lse[..., None].contiguous(), None, None, q.shape[2], k.shape[2], seed, seed, None

    def cudnn_backward(
        self, grad_out, q, k, v, out, lse, seed, offset, bias, starts_q, starts_k, rows, keys, dropout, is_causal,
        *, scale=None,
    ):  # fmt: skip
        _check(q, grad_out, out)
        assert (bias, starts_q, starts_k, rows, keys, dropout) == (None, None, None, q.shape[2], k.shape[2], 0)
        assert (lse.shape, lse.dtype, lse.data_ptr() % 16) == ((*q.shape[:3], 1), torch.float32, 0)
        assert lse.is_contiguous()
        seen = self._cudnn_mask(q, k, v, is_causal, grad_out, out, lse)
        grads = _backward(grad_out, q, k, v, out, lse[..., 0], seen, scale)
        return tuple(torch.empty_like(like).copy_(grad) for like, grad in zip((q, k, v), grads, strict=True))

    def _flash_pieces(self, q, k, v, starts_q, starts_k, rows, keys, is_causal, left, right):
        """Each sequence's index into q, into k and into the log-sum-exp, and its mask."""
        _check(q, k, v)
        assert k.shape == v.shape
        assert q.dim() == k.dim() == (4 if starts_q is None else 3)
        self.calls["flash" if starts_q is None else "varlen"] += 1
        if starts_q is None:
            pieces, keys = [(row, row, row) for row in range(len(q))], k.shape[1]
        else:
            assert starts_q.dtype == starts_k.dtype == torch.int32
            assert rows > 1, "it would swap heads and rows"
            assert starts_q.diff().max() <= rows and starts_k.diff().max() <= keys  # noqa: PT018
            ends = zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True)
            pieces = [(slice(*own), slice(*other), (..., slice(*own))) for own, other in ends]
        left, right = (-1 if side is None or side >= keys else side for side in (left, right))
        right = 0 if is_causal else right
        is_open = left < 0 and right < 0
        left, right = (keys if side < 0 else side for side in (left, right))
        for own, other, at in pieces:
            seen, shift = torch.ones(len(q[own]), len(k[other]), dtype=torch.bool), len(k[other]) - len(q[own])
            yield own, other, at, seen if is_open else seen.triu(shift - left).tril(shift + right)

    def flash(
        self, q, k, v, starts_q, starts_k, rows, keys, dropout, is_causal, debug,
        *, scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        assert (dropout, debug) == (0, False)
        out, lse = torch.full_like(q, NAN), torch.full(q.shape[:-1], NAN).mT.contiguous()
        mask = starts_q, starts_k, rows, keys, is_causal, window_size_left, window_size_right
        for own, other, at, seen in self._flash_pieces(q, k, v, *mask):
            part, lse[at] = _forward(*(x.transpose(0, 1) for x in (q[own], k[other], v[other])), seen, scale)
            out[own] = part.transpose(0, 1)
        return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)

    def flash_backward(
        self, grad_out, q, k, v, out, lse, starts_q, starts_k, rows, keys, dropout, is_causal, state, unused,
        *, scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        _check(q, grad_out, out)
        assert (dropout, lse.dtype, state.dtype) == (0, torch.float32, torch.uint64)
        assert grad_out.shape == out.shape == q.shape
        assert self.arch in (80, 90) or not 192 < q.shape[-1] <= 224
        layout = torch.empty(*q.shape[:-3], q.shape[-2], q.shape[-3])
        lse, grads = lse.as_strided(layout.shape, layout.stride()), [torch.full_like(each, NAN) for each in (q, k, v)]
        mask = starts_q, starts_k, rows, keys, is_causal, window_size_left, window_size_right
        for own, other, at, seen in self._flash_pieces(q, k, v, *mask):
            tensors = (x.transpose(0, 1) for x in (grad_out[own], q[own], k[other], v[other], out[own]))
            parts = _backward(*tensors, lse[at], seen, scale)
            for grad, where, part in zip(grads, (own, other, other), parts, strict=True):
                grad[where] = part.transpose(0, 1)
        return tuple(grads)


@contextmanager
def standing_in():
    """While it lasts, the four ops run on the CPU."""
    ops = StandIns()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", ops.cudnn, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", ops.cudnn_backward, "CPU")
        library.impl("_flash_attention_forward", ops.flash, "CPU")
        library.impl("_flash_attention_backward", ops.flash_backward, "CPU")
        yield ops
