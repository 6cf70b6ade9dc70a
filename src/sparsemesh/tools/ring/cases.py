"""Whole problems for ring attention: their inputs, what the ring makes of them, and what one device does."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.groups import all_gather_single
from sparsemesh.ring import reference
from sparsemesh.ring.api import ring_attention, ring_attention_by_head, ring_decode
from sparsemesh.ring.plan import SequencePlan
from sparsemesh.tools.check.accuracy import inaccuracy
from sparsemesh.tools.check.sampling import sampler

RESULTS = ("out", "dq", "dk", "dv")
_SCORES_AT_ONCE = 2**26
_STEPS = (1, 1, 3)
"""The last tokens of a case of decoding come in such steps."""


class Case(NamedTuple):
    """The sizes are those of the whole sequence."""

    length: int
    causal: bool = True
    window: int | None = None
    cu_seqlens: tuple[int, ...] | None = None
    batch: int = 1
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    value_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    split: Literal["sequence", "head", "decode"] = "sequence"
    queries: int | None = None
    """The last so many tokens. Only a split by sequence needs all."""
    sinks: bool = False

    def inputs(self, device: torch.device) -> list[Tensor]:
        """q, k, v, the output's gradient, and any sinks. Those are in float32, and take a good share of most rows."""
        normal, rows = sampler(device, self.dtype, seed=self.length), self.queries or self.length
        sizes = (
            (rows, self.heads, self.dim),
            (self.length, self.kv_heads, self.dim),
            (self.length, self.kv_heads, self.value_dim),
            (rows, self.heads, self.value_dim),
        )
        tensors = [normal((self.batch, *size), 1) for size in sizes]
        return [*tensors, (normal((self.heads,), 1) + 2).float()] if self.sinks else tensors

    def plan(self) -> SequencePlan:
        """For decoding, that of the cache before the queries."""
        length = self.length - (self.queries or 0) * (self.split == "decode")
        return SequencePlan(length, cu_seqlens=self.cu_seqlens and (*self.cu_seqlens[:-1], length))


def with_gradients(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor, *sinks: Tensor
) -> list[Tensor]:
    """The `RESULTS` of some attention, and then the gradient of any sinks."""
    leaves = [each.detach().requires_grad_() for each in (q, k, v, *sinks)]
    out = attend(*leaves[:3], sinks=leaves[3]) if sinks else attend(*leaves)
    # torch takes seconds to import what it checks an explicit gradient with.
    return [out.detach(), *torch.autograd.grad((out * grad_out).sum(), leaves)]


def on_one_device(case: Case, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The reference's `RESULTS` in a dtype, for a few queries at a time."""
    q, k, v, grad_out, *sinks = (each.to(dtype) for each in inputs)
    places = torch.arange(case.length - q.shape[1], case.length, device=q.device)
    step = max(_SCORES_AT_ONCE // (case.batch * case.heads * case.length), 1)
    sums = [torch.zeros_like(each, dtype=torch.float64) for each in (grad_out, q, k, v, *sinks)]
    for rows in (slice(start, start + step) for start in range(0, len(places), step)):
        seen = reference.visible(
            places[rows], case.length, causal=case.causal, window=case.window, cu_seqlens=case.cu_seqlens
        )
        parts = with_gradients(partial(reference.attention, seen=seen), q[:, rows], k, v, grad_out[:, rows], *sinks)
        for total, part in zip((sums[0][:, rows], sums[1][:, rows], *sums[2:]), parts, strict=True):
            total += part
    return [torch.atleast_2d(total).to(dtype) for total in sums]


def on_the_ring(case: Case, inputs: list[Tensor], plan: SequencePlan) -> list[Tensor]:
    """Our `RESULTS`, whole, on every rank. Decoding has only the first."""
    if case.split == "decode":
        return [_decoded(case, plan, *inputs[:3], *inputs[4:])]
    if case.split == "head":
        return _by_head(case, plan, *inputs)
    attend = partial(ring_attention, plan=plan, causal=case.causal, window=case.window)
    results = with_gradients(attend, *(plan.shard(x, 1) for x in inputs[:4]), *inputs[4:])
    for grad_sinks in results[4:]:
        dist.all_reduce(grad_sinks, group=plan.group)
    return [*(plan.unshard(each, 1) for each in results[:4]), *(each[None].to(case.dtype) for each in results[4:])]


def finding(case: Case, inputs: list[Tensor], results: list[Tensor]) -> str | None:
    """How results break the accuracy rule, if they do."""
    plain, truth = (on_one_device(case, inputs, dtype) for dtype in (case.dtype, torch.float64))
    for name, result, theirs, exact in zip((*RESULTS, "dsinks"), results, plain, truth, strict=False):
        # A query with one key has a gradient of exactly zero, which a fused op reaches only as a difference.
        is_zero = not exact.any() and result.abs().max() <= torch.finfo(case.dtype).eps
        if not is_zero and (found := inaccuracy(name, result, theirs, exact, ulps=1)):
            return found
    return None


def _by_head(case: Case, plan: SequencePlan, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> list[Tensor]:
    """Rank r has the heads r, r + ranks, and so on, which is a share of each KV head's."""
    rank, ranks = plan.group.rank(), plan.group.size()
    attend = partial(ring_attention_by_head, plan=plan, causal=case.causal, window=case.window)
    own_q, own_grad = (each[:, :, rank::ranks] for each in (q, grad_out))
    results = with_gradients(attend, own_q, plan.shard(k, 1), plan.shard(v, 1), own_grad)

    def all_heads(own: Tensor) -> Tensor:
        gathered = own.new_empty(ranks * len(own), *own.shape[1:])
        all_gather_single(gathered, own, group=plan.group)
        return gathered.view(ranks, *own.shape).movedim(0, 3).flatten(2, 3)

    return [*map(all_heads, results[:2]), *(plan.unshard(each, 1) for each in results[2:])]


def _decoded(case: Case, plan: SequencePlan, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
    first, outs = plan.length, []
    cache = [plan.shard(each[:, :first], 1) for each in (k, v)]
    for count in (q.shape[1] - sum(_STEPS), *_STEPS):
        plan = plan.extend(count)
        new = slice(plan.length - count, plan.length)
        cache = [torch.cat([old, plan.shard(each[:, new], 1)], 1) for old, each in zip(cache, (k, v), strict=True)]
        own = plan.shard(q[:, new.start - first : new.stop - first], 1)
        outs.append(plan.unshard(ring_decode(own, cache[0], cache[1], plan, window=case.window, sinks=sinks), 1))
    return torch.cat(outs, 1)
