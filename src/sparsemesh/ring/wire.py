"""All that the ring asks of `torch.distributed`."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.agreement import Terms, as_words, check_agreement
from sparsemesh.groups import all_gather_single

Messages = Sequence[tuple[int, Tensor]]
"""Each has its peer. Between two ranks they match in order."""
Arrival = Callable[[], list[Tensor]]
"""Waits for an exchange, and returns what came."""


class Wire(Protocol):
    """One rank's end. The checks put faulty ones in its place, and the benchmark one whose tiles are already there."""

    rank: int

    def exchange(self, sends: Messages, receives: Messages) -> Arrival:
        """Start to send, and to receive tensors like these. All ranks start their exchanges in the same order."""

    def agree(self, terms: Terms, device: torch.device) -> None:
        """Raise on every rank unless all have the same terms."""


class GroupWire:
    """A process group's."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank = group, group.rank()
        self._agreed: set[tuple[int, ...]] = set()

    def exchange(self, sends: Messages, receives: Messages) -> Arrival:
        """In one batch, since on NCCL two ranks that each send first would wait for each other."""
        calls = [dist.P2POp(dist.isend, each.contiguous(), group=self.group, group_peer=peer) for peer, each in sends]
        calls += [dist.P2POp(dist.irecv, each, group=self.group, group_peer=peer) for peer, each in receives]
        works = dist.batch_isend_irecv(calls) if calls else []

        def wait() -> list[Tensor]:
            while works:
                works.pop().wait()
            calls.clear()  # They kept the copies alive that were being sent.
            return [tensor for _, tensor in receives]

        return wait

    def agree(self, terms: Terms, device: torch.device) -> None:
        """Ranks that differ would hang or mix up their tiles. It waits for the device, so it asks only once.

        NCCL also needs all ranks in a group's first call, which an exchange does not promise.
        """
        if (words := as_words(terms)) in self._agreed or self.group.size() == 1:
            return
        gathered = torch.empty(self.group.size() * len(words), dtype=torch.int64, device=device)
        all_gather_single(gathered, torch.tensor(words, device=device), group=self.group)
        check_agreement("ring_attention", terms, gathered.view(-1, len(words)).tolist())
        self._agreed.add(words)
