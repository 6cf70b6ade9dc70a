"""Making sure that the ranks of a group run their backwards in the same order.

Collectives match by their order alone, so crossed backwards would swap gradients, or hang on sizes that differ. Each
forward draws a ticket, and the ranks compare tickets before a backward sends anything.
"""

import threading
from bisect import bisect_left
from collections import deque
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from sparsemesh.core.autograd_state import NO_BACKWARD, nodes_so_far, running_backward, running_checkpoint
from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.groups import all_gather_single

_REMEMBERED_CALLS = 2**14
_DIGEST_BITS, _NUMBER_BITS = 32, 31
_CURE = "every rank must run the same forwards and backwards, in the same order"


class CallLog:
    """Counts one rank's forwards.

    A reentrant checkpoint's backward belongs to a second forward, which has a new number on every rank whichever first
    forward it repeats. So the log also finds that first one, by when autograd made the checkpoint's node.
    """

    def __init__(self) -> None:
        self.count, self._thread, self._is_nested = 0, 0, False
        self._calls: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_CALLS)

    def enter(self, needs_gradient: bool) -> int:
        """Count a forward. If a reentrant checkpoint repeats it, return how many calls ago that began, and else 0."""
        self.count += 1
        # Each thread numbers its nodes by itself, and a checkpoint within another is made by autograd's thread.
        if running_backward() == NO_BACKWARD:
            if self._thread != (thread := threading.get_ident()):
                self._thread = thread
                self._calls.clear()
            self._calls.append((nodes_so_far(), self.count))
            self._is_nested = False
            return 0
        if (began := running_checkpoint()) is None:
            return 0
        self._is_nested |= not needs_gradient
        if self._is_nested:
            return 0
        first = bisect_left(self._calls, (began, 0))
        return self.count - self._calls[first][1] if first < len(self._calls) else 0


class _Member:
    """What a rank keeps for one group, whichever ops use it."""

    def __init__(self) -> None:
        self.log, self.side_stream = CallLog(), cache(_new_stream)


_members: "WeakKeyDictionary[dist.ProcessGroup, _Member]" = WeakKeyDictionary()


def _new_stream(device: torch.device) -> Any:
    cuda: Any = torch.cuda
    return cuda.Stream(device, priority=-1) if device.type == "cuda" else torch.cpu.Stream()


class Ticket:
    """One forward's place among those of its group."""

    def __init__(self, op: str, group: dist.ProcessGroup, words: tuple[int, ...], needs_gradient: bool) -> None:
        """`words` are whatever else must be the same on every rank."""
        self._op, self._group = op, group
        self._member = _members.get(group) or _members.setdefault(group, _Member())
        digest = hash((self._member.log.enter(needs_gradient), *words)) % 2**_DIGEST_BITS
        self._word = (self._member.log.count % 2**_NUMBER_BITS) << _DIGEST_BITS | digest

    def compare(self, device: torch.device) -> None:
        """Raise RuntimeError on every rank unless all have come with the same ticket.

        The host waits for the peers and for the group's earlier collectives, but not for the kernels that it has
        queued. A graph cannot raise, so there it is an assertion on the device.
        """
        if self._group.size() == 1:
            return
        if is_capturing(device):
            is_same = (self._gathered(device) == self._word).all()
            torch._assert_async(is_same, f"{self._op}: the ranks are in different backwards; {_CURE}")
            return
        with torch.get_device_module(device).stream(self._member.side_stream(device)):
            words = self._gathered(device).tolist()
        if rank := next((rank for rank, word in enumerate(words) if word != words[0]), 0):
            first, other = (word >> _DIGEST_BITS for word in (words[0], words[rank]))
            which = f"forward {first}, and rank {rank} in that of forward {other}"
            which = which if first != other else f"another forward than rank {rank}"
            raise RuntimeError(f"{self._op}: rank 0 of the group is in the backward of {which}; {_CURE}")

    def _gathered(self, device: torch.device) -> torch.Tensor:
        own = torch.full((1,), self._word, dtype=torch.int64, device=device)
        everyones = own.new_empty(self._group.size())
        all_gather_single(everyones, own, group=self._group, async_op=True).wait()
        return everyones
