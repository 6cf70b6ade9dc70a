"""All that the ring asks of `torch.distributed`."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.agreement import Terms, as_words, check_agreement
from sparsemesh.core.autograd_state import NO_BACKWARD, outside_recomputation, running_backward
from sparsemesh.core.graphs import refuse_first_call
from sparsemesh.core.groups import all_gather_single
from sparsemesh.core.order import Ticket

Messages = Sequence[tuple[int, Tensor]]
"""Each has its peer. Between two ranks they match in order."""
Arrival = Callable[[], list[Tensor]]
"""Waits for an exchange, and returns what came."""
Resume = Callable[[], None]
"""Opens a call's backward, and raises on every rank unless all are in that of the same call."""


class Communicator(Protocol):
    """One rank's sends and receives. The checks swap in faulty ones, and the benchmark one that moves no data."""

    rank: int

    def exchange(self, sends: Messages, receives: Messages) -> Arrival:
        """Start to send, and to receive tensors like these. All ranks start their exchanges in the same order."""

    def begin(self, op: str, terms: Terms, device: torch.device) -> Resume:
        """Open a call, and raise on every rank unless all have the same terms."""


class GroupCommunicator:
    """A process group's."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank = group, group.rank()
        self._agreed: set[tuple[int, ...]] = set()
        self._resumed: set[tuple[int, ...]] = set()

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

    def begin(self, op: str, terms: Terms, device: torch.device) -> Resume:
        """Ranks that differ would hang or mix up KV blocks. Asking waits for the device, so it asks only once."""
        if (words := as_words(terms)) not in self._agreed:
            refuse_first_call(f"{op} with this plan and these options", device)
            self._agree(op, terms, device)
            self._agreed.add(words)
        ticket = Ticket(op, self.group, words, torch.is_grad_enabled())
        if running_backward() != NO_BACKWARD:  # A checkpoint recomputes, and sends before any backward of ours runs.
            with outside_recomputation():
                ticket.compare(device)

        def resume() -> None:
            if words not in self._resumed:
                refuse_first_call(f"the backward of {op} with this plan and these options", device)
                self._resumed.add(words)
            ticket.compare(device)

        return resume

    def _agree(self, op: str, terms: Terms, device: torch.device) -> None:
        """NCCL also needs all ranks in a group's first call, which an exchange does not promise."""
        if self.group.size() > 1:
            words = as_words(terms)
            gathered = torch.empty(self.group.size() * len(words), dtype=torch.int64, device=device)
            all_gather_single(gathered, torch.tensor(words, device=device), group=self.group)
            check_agreement(op, terms, gathered.view(-1, len(words)).tolist())
