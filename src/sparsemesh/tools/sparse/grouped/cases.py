"""Random problems of `grouped_sparse_attention`, in the shape of those of the other ops."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.selection.configs import bucket_of
from sparsemesh.sparse.grouped import reference
from sparsemesh.sparse.grouped.backends.torch import attend
from sparsemesh.sparse.grouped.configs import GatherConfig, GroupedShape, InverseConfig
from sparsemesh.sparse.grouped.menu import GROUPED_BACKWARD, GROUPED_FORWARD
from sparsemesh.sparse.grouped.operators import grouped_lists, new_results
from sparsemesh.sparse.grouped.problem import Grouped, GroupedGradients
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.inputs import hard_lists
from sparsemesh.tools.sparse.truth import Parts, Truth, parts_of
from sparsemesh.tuning.lookup import Op


class Inputs(NamedTuple):
    """A call whose lists are as a user gives them, and for backward its results and their gradients."""

    call: Grouped
    results: tuple[Tensor, ...] = ()
    upstream: tuple[Tensor, ...] = ()

    def prepared(self) -> Grouped:
        """As the backends take it."""
        return self.call._replace(lists=grouped_lists(self.call.lists))


def options_of(call: Grouped) -> dict[str, Any]:
    """The keywords of the public function and of its reference."""
    bounds = () if call.bounds is None else call.bounds.unbind(2)
    return {"scale": call.scale, "block": call.block, **dict(zip(("origin", "start", "end"), bounds, strict=False))}


def grouped_truth(inputs: Inputs, parts: Parts | None = None) -> Truth:
    """`out` and `lse`, or given their gradients `dq`, `dk` and `dv`. Only the parts' queries count."""
    q, k = inputs.call[:2]
    parts = parts or parts_of(q, 64 * q.shape[2] * k.shape[1])
    plain, exact = (_by_reference(inputs, parts, dtype) for dtype in (q.dtype, torch.float64))
    return Truth(plain, exact)


def _by_reference(inputs: Inputs, parts: Parts, dtype: torch.dtype) -> Tensors:
    whole, upstream = inputs.call, inputs.upstream
    by_query, by_key = [], whole.k.new_zeros(2, *whole.k.shape, dtype=torch.float64)
    for part in parts:
        call = whole.part(*part)
        leaves = [each.detach().to(dtype).requires_grad_(bool(upstream)) for each in call[:3]]
        q, k, v = leaves
        results = [*reference.grouped_sparse_attention(q, k, v, call.lists, return_lse=True, **options_of(call))]
        if upstream:
            given = [grad[part].to(each.dtype) for grad, each in zip(upstream, results, strict=True)]
            *results, grad_k, grad_v = torch.autograd.grad(results, leaves, given)
            by_key[:, part[0]] += torch.stack((grad_k, grad_v))
        by_query.append([each.flatten(0, 1) for each in results])
    joined = [*map(torch.cat, zip(*by_query, strict=True)), *by_key.to(dtype)]
    return dict(zip(("dq", "dk", "dv") if upstream else ("out", "lse"), joined, strict=False))


@dataclass(frozen=True)
class GroupedSizes:
    """The sizes of a call. The queries are the last of the tokens."""

    batch: int
    queries: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    n: int
    block: int = 1
    lists: int = 1
    run: int = 1
    """In usual lists, the consecutive indices that are chosen together."""
    dtype: torch.dtype = torch.bfloat16
    spread: int = 1
    """The logits' standard deviation."""
    offset: int = 0
    """The size of what all keys have in common."""
    hard: bool = True

    def __str__(self) -> str:
        lists = f"{self.lists} x {self.n} blocks of {self.block} in {self.tokens} tokens"
        heads = f"{self.heads}/{self.kv_heads} heads of {self.dim}, {str(self.dtype).removeprefix('torch.')}"
        return f"{self.batch} x {self.queries} queries, {lists}, {heads}" + ", peaked" * (self.spread > 1)

    @property
    def shape(self) -> GroupedShape:
        """What the operators look up."""
        queries, group = bucket_of(self.batch * self.queries * self.kv_heads), self.heads // self.kv_heads
        return GroupedShape(queries, self.n * self.block, self.block, group, self.dim, self.dtype.itemsize)

    def call(self, device: torch.device, seed: int = 0) -> Grouped:
        """Hard keys and values lie as transformers caches them, between rows of NaN."""
        normal, sizes = sampler(device, self.dtype, seed), (self.batch, self.queries, self.lists, self.n)
        q = normal((self.batch, self.queries, self.heads, self.dim), 1)
        if self.hard:
            memory = normal((2, self.batch, self.kv_heads, self.tokens + 2, self.dim), 1)
            memory[:, :, :, 0] = memory[:, :, :, -1] = torch.nan
            k, v = memory[:, :, :, 1:-1].transpose(2, 3)
            rows, blocks = self.batch * self.queries * self.lists, -(-self.tokens // self.block)
            lists = hard_lists(rows, self.n, blocks, torch.int64, seed).view(sizes).to(device)
        else:
            k, v = normal((2, self.batch, self.tokens, self.kv_heads, self.dim), 1)
            lists = self._usual_lists(device, seed)
        k.add_(normal((self.dim,), 1), alpha=self.offset)
        bounds = self._bounds(seed).to(device) if self.block > 1 else None
        return Grouped(q, k, v, lists, bounds, self.block, self.spread * self.dim**-0.5)

    def _bounds(self, seed: int) -> Tensor:
        """Usual ones are causal. Hard ones cut blocks at both ends, and reach outside the KV cache."""
        sizes, generator = (self.batch, self.queries), torch.Generator().manual_seed(seed)
        if not self.hard:
            ends = torch.arange(self.tokens - self.queries, self.tokens) + 1
            return (ends[:, None] * torch.tensor([0, 0, 1])).repeat(self.batch, 1, 1)
        spans = (-self.block, self.block), (-9, self.tokens // 4), (self.tokens // 2, self.tokens + 9)
        return torch.stack([torch.randint(*span, sizes, generator=generator) for span in spans], 2)

    def _usual_lists(self, device: torch.device, seed: int) -> Tensor:
        """A query's own run, and random earlier ones. An early query's list ends in -1."""
        size, normal = self.run * self.block, sampler(device, torch.float32, seed + 1)
        runs, lists = torch.arange(max(-(-self.tokens // size), self.n), device=device), []
        for positions in torch.arange(self.tokens - self.queries, self.tokens, device=device).split(1024):
            own = positions[:, None, None] // size
            scores = normal((self.batch, len(positions), self.lists, len(runs)), 1).masked_fill(runs == own, torch.inf)
            best = scores.masked_fill(runs > own, -torch.inf).topk(-(-self.n // self.run)).indices
            chosen = (best[..., None] * self.run + runs[: self.run]).flatten(3)[..., : self.n]
            lists.append(chosen.masked_fill(chosen * self.block > positions[:, None, None], -1).int())
        return torch.cat(lists, 1)

    def truth(self, inputs: Inputs) -> Truth:
        """Of all the results."""
        return grouped_truth(inputs)


class GroupedForward(GroupedSizes):
    """Its forward pass."""

    op: ClassVar[Op[Any, Any]] = GROUPED_FORWARD

    def inputs(self, device: torch.device, seed: int = 0) -> Inputs:
        """The call."""
        return Inputs(self.call(device, seed))

    def launch(self, inputs: Inputs, config: GatherConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set or tuned."""
        from sparsemesh.sparse import dispatch

        results = new_results(inputs.call.q)
        dispatch.grouped_forward(inputs.prepared(), *results, config, gpu)
        return dict(zip(("out", "lse"), results, strict=True))


class GroupedBackward(GroupedSizes):
    """Its backward pass."""

    op: ClassVar[Op[Any, Any]] = GROUPED_BACKWARD

    def inputs(self, device: torch.device, seed: int = 0) -> Inputs:
        """With the results of plain PyTorch's forward."""
        call, normal = self.call(device, seed), sampler(device, self.dtype, seed + 2)
        results = new_results(call.q)
        if device.type != "meta":
            attend(Inputs(call).prepared(), *results)
        return Inputs(call, results, tuple(normal(each.shape, 1).to(each.dtype) for each in results))

    def launch(self, inputs: Inputs, config: InverseConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set or tuned."""
        from sparsemesh.sparse import dispatch

        q, k = inputs.call[:2]
        grad_q, grad_kv = q.new_empty(q.shape), k.new_empty(2, *k.shape, dtype=torch.float32)
        gradients = GroupedGradients._make([*inputs.results, *inputs.upstream, grad_q, grad_kv])
        dispatch.grouped_backward(inputs.prepared(), gradients, config, gpu)
        return {"dq": grad_q, "dk": grad_kv[0].to(k.dtype), "dv": grad_kv[1].to(k.dtype)}


GROUPED_MODELS = {
    "qwen4": GroupedSizes(1, 32768, 32768, 16, 2, 256, 2051, run=4, hard=False),
    "minimax-m3": GroupedSizes(1, 32768, 32768, 64, 4, 128, 16, block=128, lists=4, hard=False),
    "kolibri": GroupedSizes(1, 32768, 32768, 48, 4, 128, 2184, hard=False),
}
"""The defaults of transformers' `qwen4`, `minimax_m3_vl` and `kolibri1_1`, on one sequence."""
