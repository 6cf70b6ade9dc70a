"""Every rank of a ring, played in turn on one device. Only the communicator is not that of a real run."""

from collections import Counter

import torch
from torch import Tensor

from sparsemesh.core.agreement import Terms
from sparsemesh.ring.autograd import attend
from sparsemesh.ring.blocks import Window
from sparsemesh.ring.comm import Arrival, Messages, Resume
from sparsemesh.ring.packing import packed
from sparsemesh.ring.partition import zigzag
from sparsemesh.ring.schedule import RankPlan
from sparsemesh.tools.ring.cases import Case

Mail = dict[tuple[int, int, int], Tensor]
"""By sender, receiver, and number between the two."""


class _Recorded:
    """A message is the one that its sender left when it was last played, or zeros before that. Nothing is copied."""

    def __init__(self, rank: int, mail: Mail) -> None:
        self.rank, self._mail, self.counts = rank, mail, Counter[tuple[int, int]]()
        self.is_settled = False
        """From then on the messages stay where they are, so that a CUDA graph can read them."""

    def exchange(self, sends: Messages, receives: Messages) -> Arrival:
        for peer, tensor in () if self.is_settled else sends:
            self._mail[self._next(self.rank, peer)] = tensor.detach().contiguous()
        found = [(self._mail.get(self._next(peer, self.rank)), room) for peer, room in receives]
        return lambda: [room.zero_() if tensor is None else tensor for tensor, room in found]

    def begin(self, op: str, terms: Terms, device: torch.device) -> Resume:
        """One process cannot disagree with itself."""
        return lambda: None

    def _next(self, sender: int, receiver: int) -> tuple[int, int, int]:
        self.counts[sender, receiver] += 1
        return sender, receiver, self.counts[sender, receiver]


class Rehearsal:
    """A case that is split by sequence."""

    def __init__(self, case: Case, inputs: list[Tensor], ranks: int) -> None:
        partition = packed(case.cu_seqlens, ranks) if case.cu_seqlens else zigzag(case.length, ranks)
        mail, window = Mail(), Window.of(case.causal, case.window, case.length)
        self._comms, self._scale = [_Recorded(rank, mail) for rank in range(ranks)], case.dim**-0.5
        self.steps = [RankPlan(partition, comm).steps(window) for comm in self._comms]
        tokens = [[token for span in spans for token in span] for spans in partition.spans]
        self._tokens = [torch.tensor(own, dtype=torch.int64, device=inputs[0].device) for own in tokens]
        self._shards = [[each[:, own].contiguous() for each in inputs[:4]] for own in self._tokens]
        self._sinks = inputs[4].detach().requires_grad_() if case.sinks else None

    def forward(self, rank: int) -> Tensor:
        """One rank's output."""
        comm, (q, k, v, _) = self._comms[rank], self._shards[rank]
        comm.counts.clear()
        resume = comm.begin("ring_attention", {}, q.device)
        return attend(q, k, v, self._sinks, self.steps[rank], comm, self._scale, resume)

    def forward_backward(self, rank: int) -> list[Tensor]:
        """Its output, and its gradients of q, k and v."""
        *leaves, grad_out = self._shards[rank]
        with torch.enable_grad():
            for leaf in leaves:
                leaf.requires_grad_()
            out = self.forward(rank)
        learning = leaves if self._sinks is None else [*leaves, self._sinks]
        return [out.detach(), *torch.autograd.grad(out, learning, grad_out)[:3]]

    def results(self) -> list[Tensor]:
        """Those of all ranks, whole. It takes a round for the KV blocks to arrive, and one more for their gradients."""
        ranks = range(len(self._comms))
        for rank in [*ranks, *ranks]:
            self.forward_backward(rank)
        for comm in self._comms:
            comm.is_settled = True
        order = torch.cat(self._tokens).argsort()
        return [torch.cat(shards, 1)[:, order] for shards in zip(*map(self.forward_backward, ranks), strict=True)]
