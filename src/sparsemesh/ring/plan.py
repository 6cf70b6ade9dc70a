"""`SequencePlan`."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.arguments import check_tensor, whole_number
from sparsemesh.core.autograd_state import check_collective_backward
from sparsemesh.core.graphs import is_capturing, refuse_first_call
from sparsemesh.core.groups import Group, all_gather_single, meeting_place, process_group, reduce_scatter_single
from sparsemesh.ring.blocks import shifted
from sparsemesh.ring.comm import GroupCommunicator, Resume
from sparsemesh.ring.eager import eagerly
from sparsemesh.ring.packing import packed
from sparsemesh.ring.partition import zigzag
from sparsemesh.ring.schedule import RankPlan

MAX_LENGTH = 2**31 - 1


class SequencePlan:
    """Partitions the tokens of a sequence among the ranks of a group, so that each has as much causal attention.

    Every rank makes the same plan, without communication. One plan serves all layers, and any number of steps.

    Args:
        length: The tokens of the whole sequence. It need not divide, and may be less than the number of ranks.
        group: A process group or a 1-D `DeviceMesh`. Default: all ranks.
        cu_seqlens: For packed documents, where each starts, and then `length`. They hold for every row of a batch.
            A tensor is read on the host, here and never again.

    Attributes:
        length: As given.
        group: The process group.
        sizes: The tokens in each rank's shard. They differ by one at most.
    """

    def __init__(self, length: int, *, group: Group = None, cu_seqlens: Tensor | Sequence[int] | None = None) -> None:
        length = whole_number("length", length, 1, MAX_LENGTH)
        bounds = None if cu_seqlens is None else _bounds(cu_seqlens, length)
        self.group = process_group(group)
        partition = zigzag(length, self.group.size()) if bounds is None else packed(bounds, self.group.size())
        self._take(RankPlan(partition, GroupCommunicator(self.group), fingerprint=hash((length, *(bounds or ())))))

    def _take(self, local: RankPlan) -> None:
        self.local, self.length = local, local.partition.length
        self.sizes = tuple(sum(map(len, spans)) for spans in local.queries)

    def __repr__(self) -> str:
        return f"<SequencePlan: {self.sizes[self.local.rank]} of {sum(self.sizes)} tokens on rank {self.local.rank}>"

    @cached_property
    def positions(self) -> Tensor:
        """`[tokens of the shard]` int64: each one's place in its document, for RoPE. With NCCL it is on the GPU."""
        partition, device = self.local.partition, meeting_place(self.group)
        refuse_first_call("reading a plan's positions", device)
        segments = partition.segments(self.local.queries[self.local.rank])
        return _numbers((shifted(segment.tokens, -partition.bounds[segment.document]) for segment in segments), device)

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """A copy of this rank's tokens of `x`, which has all of them along `dim`. Nothing is sent."""
        dim = _check_tokens(x, dim, sum(self.sizes), "the plan covers", "pass the whole sequence")
        own = (shifted(span, -self.local.first) for span in self.local.queries[self.local.rank])
        return x.index_select(dim, _numbers(own, x.device))

    @eagerly
    def unshard(self, x: Tensor, dim: int) -> Tensor:
        """The whole tensor in the order of the sequence, on every rank, from each one's shard. All ranks must call it.

        Backward **sums** the ranks' gradients, and gives each its shard of the sum. So if every rank computes the same
        loss from the result, gradients are right once they are averaged over the ranks, as DDP and FSDP2 do.
        """
        dim = _check_tokens(x, dim, self.sizes[self.local.rank], "this rank's shard has", "pass what plan.shard gives")
        x = x.movedim(dim, 0)
        terms = {
            "the hash of the plan's length and cu_seqlens": self.local.fingerprint,
            "the elements of a token": x.shape[1:].numel(),
            "the dtype": x.dtype,
        }
        gather: Any = _Unshard.apply
        whole: Tensor = gather(x, self, self.local.comm.begin("SequencePlan.unshard", terms, x.device))
        return whole.movedim(0, dim).contiguous()

    def extend(self, count: int) -> "SequencePlan":
        """The plan for `count` more tokens, which continue the last document. Earlier tokens stay where they are.

        Its `shard`, `unshard`, `positions` and `sizes` are of the new tokens only, and so are the queries that it
        attends with. The keys and values are each rank's KV cache, with those of its new tokens appended.
        """
        count = whole_number("count", count, 1, MAX_LENGTH - self.length)
        following = copy.copy(self)
        vars(following).pop("positions", None)
        local = self.local
        following._take(RankPlan(local.partition.extended(count), local.comm, self.length, local.fingerprint))
        return following


class _Unshard(torch.autograd.Function):
    """Along the first dimension. Shards travel padded to the longest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: SequencePlan, resume: Resume) -> Tensor:
        room, rows = max(plan.sizes), dict[int, range]()
        for rank, spans in enumerate(plan.local.queries):
            ends = pairwise(accumulate(map(len, spans), initial=rank * room))
            rows |= {span.start: range(*each) for span, each in zip(spans, ends, strict=True)}
        ctx.plan, ctx.resume, ctx.places = plan, resume, _numbers((rows[start] for start in sorted(rows)), x.device)
        gathered = x.new_empty(len(plan.sizes) * room, *x.shape[1:])
        padded = torch.cat([x, x.new_zeros(room - len(x), *x.shape[1:])])
        all_gather_single(gathered, padded.contiguous(), group=plan.group)
        return gathered.index_select(0, ctx.places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        check_collective_backward("SequencePlan.unshard", grad)
        ctx.resume()
        plan, room = ctx.plan, max(ctx.plan.sizes)
        shards = grad.new_zeros(len(plan.sizes) * room, *grad.shape[1:]).index_copy_(0, ctx.places, grad)
        own = grad.new_empty(room, *grad.shape[1:])
        reduce_scatter_single(own, shards, group=plan.group)
        return own[: plan.sizes[plan.local.rank]], None, None


def _numbers(spans: Iterable[range], device: torch.device) -> Tensor:
    """A graph cannot copy them from the host, so there they take a kernel for each span."""
    place = device if is_capturing(device) else "cpu"
    return torch.cat([torch.arange(span.start, span.stop, device=place) for span in (range(0), *spans)]).to(device)


def _check_tokens(x: Tensor, dim: int, tokens: int, whose: str, cure: str) -> int:
    check_tensor("x", x)
    if x.dim() == 0:
        raise ValueError(f"x is a scalar, but {whose} {tokens} tokens: {cure}")
    dim = whole_number("dim", dim, -x.dim(), x.dim() - 1)
    if x.shape[dim] != tokens:
        raise ValueError(f"x has {x.shape[dim]} tokens along dim {dim}, but {whose} {tokens}: {cure}, or another dim")
    return dim


def _bounds(cu_seqlens: Tensor | Sequence[int], length: int) -> list[int]:
    """Empty documents are dropped."""
    given = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens
    if not isinstance(given, Sequence) or not all(type(each) is int for each in given):
        raise TypeError("cu_seqlens must be integers, in a list or a tensor of one dimension: cast or flatten it")
    if len(given) < 2 or given[0] != 0 or given[-1] != length or any(a > b for a, b in pairwise(given)):
        raise ValueError(
            f"cu_seqlens must rise from 0 to length={length}, got {str(given)[:80]}: "
            "give the running sum of the documents' lengths, with a 0 in front"
        )
    return sorted(set(given))
