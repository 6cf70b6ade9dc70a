"""Random problems for the four ops of sparse attention, for the gate, the tuner and the benchmark.

Each makes its inputs, launches a config on them, also on meta tensors, and works out the truth.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.selection.configs import bucket_of
from sparsemesh.sparse.backends.torch import attend
from sparsemesh.sparse.configs import (
    AttendConfig,
    AttendShape,
    GradientConfig,
    PoolConfig,
    PoolShape,
    ScoreConfig,
    ScoreShape,
)
from sparsemesh.sparse.menu import ATTEND, GRADIENT, POOL, SCORE
from sparsemesh.sparse.problem import Attention, Gradients, Scales, Scoring
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.grouped.cases import GroupedBackward, GroupedForward
from sparsemesh.tools.sparse.inputs import hard_lists, make_cache, usual_lists
from sparsemesh.tools.sparse.truth import Parts, Truth, attention_truth, parts_of, pool_truth, score_truth
from sparsemesh.tuning.lookup import Op


def _layout(dtype: torch.dtype, page: int | None = None) -> str:
    return str(dtype).removeprefix("torch.") + (f", pages of {page}" if page else "")


@dataclass(frozen=True)
class PoolProblem:
    """A call of `pool_keys`."""

    op: ClassVar[Op[Any, Any]] = POOL
    batch: int
    tokens: int
    pool: int
    dim: int
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.batch} x {self.tokens} keys of {self.dim} in pools of {self.pool}, {_layout(self.dtype)}"

    @property
    def shape(self) -> PoolShape:
        """What the operator looks up."""
        return PoolShape(bucket_of(self.batch * (self.tokens // self.pool)), self.pool, self.dim)

    def inputs(self, device: torch.device, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, the gate and the bias."""
        normal, sizes = sampler(device, self.dtype, seed), (self.batch, self.tokens, self.dim)
        return normal(sizes, 1), normal(sizes, 1), normal((self.pool, self.dim), 1)

    def launch(self, inputs: tuple[Tensor, Tensor, Tensor], config: PoolConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set or tuned."""
        from sparsemesh.sparse import dispatch

        out = inputs[0].new_empty(self.batch, self.tokens // self.pool, self.dim)
        dispatch.pool_keys(*inputs, out, config, gpu)
        return {"pooled": out}

    def truth(self, inputs: tuple[Tensor, Tensor, Tensor]) -> Truth:
        """Of all the results."""
        return pool_truth(*inputs)


@dataclass(frozen=True)
class ScoreProblem:
    """A call of `index_scores`."""

    op: ClassVar[Op[Any, Any]] = SCORE
    batch: int
    queries: int
    keys: int
    heads: int
    first_pos: int | tuple[int, ...]
    """A tuple is given as a tensor."""
    dim: int = 128
    pool: int = 1
    page: int | None = None
    dtype: torch.dtype = torch.bfloat16
    weights: torch.dtype = torch.float32
    hard: bool = True

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.queries} queries, {self.keys} keys, {self.heads} heads of {self.dim}"
        return f"{sizes}, pool={self.pool}, {_layout(self.dtype, self.page)}"

    @property
    def shape(self) -> ScoreShape:
        """What the operator looks up."""
        lengths = bucket_of(self.queries), bucket_of(self.keys)
        return ScoreShape(self.batch, *lengths, self.heads, self.dim, self.dtype.itemsize)

    def inputs(self, device: torch.device, seed: int = 0) -> Scoring:
        """The weights have both signs."""
        sizes, first = (self.batch, self.queries, self.heads), self.first_pos
        q = sampler(device, self.dtype, 3 * seed)((*sizes, self.dim), 1)
        weights = sampler(device, self.weights, 3 * seed + 1)(sizes, 1)
        keys = make_cache((self.batch, self.keys, self.dim), self.page, self.hard, self.dtype, device, 3 * seed + 2)
        if isinstance(first, tuple):
            return Scoring(q, keys, weights, torch.tensor(first).to(device), 0, self.pool, self.dim**-0.5)
        return Scoring(q, keys, weights, None, first, self.pool, self.dim**-0.5)

    def launch(self, inputs: Scoring, config: ScoreConfig, gpu: GPU, scales: Scales | None = None) -> Tensors:
        """Run a config, whatever is set or tuned."""
        from sparsemesh.sparse import dispatch

        out = inputs.q.new_empty(self.batch, self.queries, self.keys, dtype=torch.float32)
        dispatch.index_scores(inputs, out, config, gpu, scales)
        return {"scores": out}

    def truth(self, inputs: Scoring) -> Truth:
        """Of all the results."""
        return score_truth(inputs, self.parts(inputs.q))

    def parts(self, q: Tensor) -> Parts:
        """Those in which the truth is worked out."""
        return parts_of(q, 32 * self.heads * self.keys)


@dataclass(frozen=True)
class Lists:
    """The sizes of a call of `sparse_attention`."""

    batch: int
    queries: int
    tokens: int
    k: int
    heads: int
    dim: int = 576
    value_dim: int = 512
    page: int | None = None
    dtype: torch.dtype = torch.bfloat16
    indices: torch.dtype = torch.int32
    spread: int = 1
    """The logits' standard deviation."""
    offset: int = 0
    """The size of what all keys have in common, beside what sets them apart."""
    hard: bool = True

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.queries} queries, {self.k} of {self.tokens} tokens, {self.heads} heads"
        unusual = ", peaked" * (self.spread > 1) + ", offset" * (self.offset > 0)
        return f"{sizes} of {self.dim}/{self.value_dim}, {_layout(self.dtype, self.page)}{unusual}"

    @property
    def shape(self) -> AttendShape:
        """What the operators look up."""
        queries = bucket_of(self.batch * self.queries)
        return AttendShape(queries, self.k, self.heads, self.dim, self.value_dim, self.dtype.itemsize)

    def attention(self, device: torch.device, seed: int) -> Attention:
        """The call."""
        q = sampler(device, self.dtype, 4 * seed)((self.batch, self.queries, self.heads, self.dim), 1)
        kv = make_cache((self.batch, self.tokens, self.dim), self.page, self.hard, self.dtype, device, 4 * seed + 1)
        if self.offset:
            kv.pages.add_(sampler(device, self.dtype, 4 * seed + 2)((self.dim,), 1), alpha=self.offset)
        sizes = self.batch * self.queries, self.k, self.tokens
        if self.hard:
            lists = hard_lists(*sizes, self.indices, 4 * seed + 2)
        else:
            lists = usual_lists(*sizes, device, 4 * seed + 2)
        indices = lists.to(device, self.indices).view(self.batch, self.queries, self.k)
        return Attention(q, kv, indices, self.value_dim, self.spread * self.dim**-0.5)

    def _new_results(self, q: Tensor) -> tuple[Tensor, Tensor]:
        return q.new_empty(*q.shape[:3], self.value_dim), q.new_empty(q.shape[:3], dtype=torch.float32)

    def _parts(self, q: Tensor) -> Parts:
        return parts_of(q, 64 * self.k * (self.dim + self.heads))


class AttendProblem(Lists):
    """Its forward pass."""

    op: ClassVar[Op[Any, Any]] = ATTEND

    def inputs(self, device: torch.device, seed: int = 0) -> Attention:
        """The call."""
        return self.attention(device, seed)

    def launch(self, inputs: Attention, config: AttendConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set or tuned."""
        from sparsemesh.sparse import dispatch

        out, lse = self._new_results(inputs.q)
        dispatch.sparse_forward(inputs, out, lse, config, gpu)
        return {"out": out, "lse": lse}

    def truth(self, inputs: Attention) -> Truth:
        """Of all the results."""
        return attention_truth(inputs, self._parts(inputs.q))


class Backward(NamedTuple):
    """A call, its results, and their gradients."""

    call: Attention
    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor


class GradientProblem(Lists):
    """Its backward pass."""

    op: ClassVar[Op[Any, Any]] = GRADIENT

    def inputs(self, device: torch.device, seed: int = 0) -> Backward:
        """Forward is plain PyTorch's, so that a fault in its kernels is not blamed on these."""
        call = self.attention(device, seed)
        out, lse = self._new_results(call.q)
        if device.type != "meta":
            attend(call, out, lse)
        normal = sampler(device, self.dtype, 4 * seed + 3)
        return Backward(call, out, lse, normal(out.shape, 1), normal(lse.shape, 1).float())

    def launch(self, inputs: Backward, config: GradientConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set or tuned."""
        from sparsemesh.sparse import dispatch

        call = inputs.call
        grad_q, grad_kv = call.q.new_empty(call.q.shape), inputs.lse.new_empty(call.kv.pages.shape)
        found = dispatch.sparse_backward(call, Gradients(*inputs[1:], grad_q, grad_kv), config, gpu)
        assert found is not None
        return {"dq": grad_q, "dkv": found.to(self.dtype)}

    def truth(self, inputs: Backward) -> Truth:
        """Of all the results."""
        return attention_truth(inputs.call, self._parts(inputs.call.q), (inputs.grad_out, inputs.grad_lse))


Problem = PoolProblem | ScoreProblem | AttendProblem | GradientProblem | GroupedForward | GroupedBackward
