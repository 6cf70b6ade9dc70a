"""The indexers' loss in one forward of a decoder, and the way that its gradient takes back into the layers.

A layer returns only its hidden states, and under a reentrant checkpoint its first forward has no graph at all. So the
terms are added up as plain values, and the graph of each hangs on its attention's output. The sum hangs on the
decoder's output, and so backward reaches it before any layer. It leaves its gradient there for the terms to take.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.sparse.loss.api import indexer_loss

LESSON = "indexer_lesson"
"""The keyword that carries it to each layer's attention, also when checkpointing runs the layer again."""


class Index(NamedTuple):
    """What an indexer scored, with the graph of its own parameters alone."""

    q: Tensor
    weights: Tensor
    keys: Tensor
    """One for each row that attention has."""
    scale: float
    listed: Tensor
    """`[batch, t, n]`: the rows that it chose by their scores."""


class Attended(NamedTuple):
    """What the attention made of some queries, in the form that `indexer_loss` takes."""

    q: Tensor
    kv: Tensor
    lse: Tensor
    scale: float


def learning(learns: bool) -> torch.set_grad_enabled:
    """Within this, an indexer has a graph only if it learns."""
    return torch.set_grad_enabled(learns and torch.is_grad_enabled())


class _Gradient:
    """That of the sum, in the running backward."""

    value: Tensor | None = None


class _Term(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, term: Tensor, gradient: _Gradient) -> Tensor:
        ctx.gradient = gradient
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        if ctx.gradient.value is None:
            raise RuntimeError(
                "patch was given indexer_loss, and this backward does not start from the model's own loss, so the "
                "indexer would learn nothing: pass labels, add sparsemesh.hf.indexer_loss(model) to your loss, or "
                "patch with indexer_loss=0"
            )
        return grad_out, ctx.gradient.value.to(grad_out.device), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, total: Tensor, gradient: _Gradient) -> tuple[Tensor, Tensor]:
        ctx.gradient, ctx.shape, ctx.like = gradient, hidden.shape, {"dtype": hidden.dtype, "device": hidden.device}
        ctx.set_materialize_grads(False)
        return hidden.clone(), total.clone()  # FSDP2 warns of an output that is a view.

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor, None, None]:
        ctx.gradient.value = grad_total
        return torch.zeros(ctx.shape, **ctx.like) if grad_hidden is None else grad_hidden, None, None


class Lesson:
    """It is no dataclass or tuple, so that FSDP2 and accelerate hand it on as it is."""

    def __init__(self, counted: Tensor, divisor: Any, has_labels: bool = True) -> None:
        """The loss is the sum over the queries that are `counted [batch, t]`, over `divisor`."""
        self.counted, self._divisor, self._has_labels = counted, divisor, has_labels
        self._terms: list[Tensor] | None = []
        self._gradient = _Gradient()

    def check(self, layout: Layout, has_all_heads: bool) -> None:
        """Raise ValueError where a layer's term would be wrong."""
        if not has_all_heads:
            raise ValueError(
                "indexer_loss needs all of attention's heads, and tensor parallelism has split them: "
                "shard with FSDP2 and cp, or patch with indexer_loss=0"
            )
        if isinstance(layout, Documents) and layout.plan is not None and not self._has_labels:
            raise ValueError("across cp, indexer_loss counts the tokens by their labels: give shard_batch labels")

    def by_query(self, index: Index) -> list[Tensor]:
        """The last arguments of `teach`, which are all `[batch, t, ...]`."""
        return [index.q, index.weights, index.listed, self.counted]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def teach(
        self, index: Index, attended: Attended, out: Tensor, index_q: Tensor, weights: Tensor, listed: Tensor,
        counted: Tensor, *, share: float = 1.0,
    ) -> Tensor:  # fmt: skip
        """Add a `share` of the term of some of a layer's queries. Go on with the result in the place of their `out`."""
        q, kv, lse, scale = attended
        student = index_q.to(q.dtype), index.keys.to(q.dtype), weights
        kv = kv[:, : index.keys.shape[1]]  # A static KV cache has room to spare.
        losses = indexer_loss(*student, q, kv, lse, listed, scale=scale, index_scale=index.scale)
        term = losses.where(counted.to(losses.device), 0).sum() * share
        value = term.detach()
        if self._terms is not None:  # Or this is a checkpoint's recomputation.
            self._terms.append(value)
        return _Term.apply(out, term, self._gradient) if term.requires_grad else out  # type: ignore[no-untyped-call]

    def finish(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What to go on with in the place of the decoder's output, and the sum of the layers' terms."""
        terms, self._terms = self._terms or [], None
        total = torch.stack([each.to(hidden.device) for each in terms]).sum()
        hidden, total = _Sum.apply(hidden, total, self._gradient)  # type: ignore[no-untyped-call]
        return hidden, total

    def mean(self, total: Tensor) -> Tensor:
        """A sum over the queries, divided as the language loss is."""
        mean: Tensor = total / (self._divisor.to(total.device) if isinstance(self._divisor, Tensor) else self._divisor)
        return mean


def lesson_in(named: Mapping[str, Any], layout: Layout, has_all_heads: bool) -> Lesson | None:
    """That among a layer's keywords, if any. Raise ValueError where the layer's term would be wrong."""
    lesson: Lesson | None = named.get(LESSON)
    if lesson is not None:
        lesson.check(layout, has_all_heads)
    return lesson
