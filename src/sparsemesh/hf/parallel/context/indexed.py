"""Sparse attention across `cp`. Each rank keeps its queries, and gathers the latents and index keys."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.parallel.context.batch import PLAN
from sparsemesh.hf.parallel.context.shard import without_waiting
from sparsemesh.hf.sparse.documents import Documents, Segment
from sparsemesh.hf.sparse.patching import family_of
from sparsemesh.ring.plan import SequencePlan


def is_sparse(decoder: nn.Module) -> bool:
    """Whether `patch` has switched its attention."""
    return family_of(decoder) is not None


def give_documents(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook between that of context parallelism, which has checked the shard, and that of `patch`."""
    return args, kwargs | {"attention_mask": _documents(kwargs[PLAN], kwargs["attention_mask"])}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _documents(plan: SequencePlan, own: Tensor) -> Documents:
    """For a shard of the shape and on the device of `own [batch, t]`."""
    partition = plan.local.partition
    segments = [
        Segment(sequence, tokens.start + offset, len(tokens), origin, tokens.start - origin)
        for document, tokens, offset in partition.segments(plan.local.queries[plan.local.rank])
        for origin in [partition.bounds[document]]
        for sequence in range(len(own))
    ]
    bounds = torch.tensor(partition.bounds, device="cpu")
    origins, rows = bounds[:-1].repeat_interleave(bounds.diff()), plan.shard(torch.arange(plan.length, device="cpu"), 0)
    origins, rows = without_waiting(origins, own.device), without_waiting(rows, own.device)
    return Documents(origins.expand(len(own), -1), rows, torch.tensor(segments, device="cpu").flatten(), plan)
