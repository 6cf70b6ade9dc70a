"""One rank's pool: the buffers that its peers read and write, which all layers use in turn."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.agreement import Terms, as_words
from sparsemesh.core.backends import launching
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.graphs import is_capturing, keep_for_graphs
from sparsemesh.core.order import CallLog
from sparsemesh.hopper import launch
from sparsemesh.moe.parallel.symmetric import faults
from sparsemesh.moe.parallel.symmetric.memory import MOST_RANKS, Mapping

TILE = 128
"""The tokens that one signal stands for."""
_CONTROL_BYTES = 2304
_ALIGNMENT = 256


class Layout(NamedTuple):
    """The sizes that a pool is made for. A call may have fewer tokens, narrower ones, or fewer choices."""

    ranks: int
    max_tokens: int
    row_bytes: int
    top_k: int

    @property
    def tiles(self) -> int:
        """Of each rank's tokens."""
        return -(-self.max_tokens // TILE)

    @property
    def places(self) -> list[int]:
        """Where each array of peers.cuh's `Peers` starts, and then the size of the whole."""
        packets, tokens = self.ranks * self.tiles, self.tiles * TILE
        slots, rows = tokens * self.top_k, tokens * self.row_bytes
        staged = rows if self.ranks > 1 else 0
        sizes = (TILE // 8 * packets, 8 * packets, 4 * slots, 4 * slots, staged, 8 * packets, 4 * slots)
        aligned = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in (*sizes, (self.ranks - 1) * rows))
        return list(accumulate(aligned, initial=_CONTROL_BYTES))


def streams_of(device: torch.device) -> Any:
    """The module that has a device's streams."""
    return torch.get_device_module(device)


class Pool:
    """It must be cleared on every rank before any rank uses it."""

    def __init__(
        self, mapping: Mapping, layout: Layout, rank: int, seconds: float, found_inf: Tensor, sms: int = 0
    ) -> None:
        """A wait may last `seconds`, and a failure sets the float32 `found_inf` to 1.

        Ranks that share a GPU are each given their `sms`.
        """
        self.layout, self.rank, self.device = layout, rank, mapping.own.device
        self._mapping, self._seconds, self.found_inf = mapping, seconds, found_inf
        self.faults = mapping.own[: 8 * layout.ranks].view(torch.int64)
        self.streams, is_pinned = streams_of(self.device), self.device.type == "cuda"
        with launching(self.device):
            self.side = self.streams.Stream(priority=-1)
            self.alarm = torch.zeros(layout.ranks, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
            """The faults again, where the kernels can write them and the host can look without waiting."""
        self._alarm, self._main = self.alarm.numpy(), self.streams.current_stream(self.device)
        addresses = (*mapping.addresses, *[0] * (MOST_RANKS - layout.ranks))
        failing = round(seconds * 1e9), self.alarm.data_ptr(), found_inf.data_ptr()
        self._peers = (*addresses, *failing, *layout.places[:-1], rank, layout.ranks, layout.tiles)
        """The words of peers.cuh's `Peers`."""
        self.has_gpu = not sms
        self.sms = sms or gpu_of(self.device).sms
        self.for_gemms = self.sms
        """More than `sms` only if the GEMMs of ranks that share a GPU take turns on it."""
        self._calls: dict[int, Terms] = {}
        self._log, self._is_in_a_graph = CallLog(), False

    def take_stream(self) -> Any:
        """The current stream, for a pass. Passes share the pool, so it first waits for the last one's stream."""
        main = self.streams.current_stream(self.device)
        if is_capturing(self.device):
            self._is_in_a_graph = True
            keep_for_graphs(self)
        elif main != self._main:
            main.wait_stream(self._main)
            self._main = main
        return main

    def count_forward(self, needs_gradient: bool) -> int:
        """As `CallLog.enter`. Replays go uncounted, so once there is a graph the log can tell nothing."""
        return 0 if self._is_in_a_graph else self._log.enter(needs_gradient)

    def run(self, plan: launch.Plan, *arguments: Any) -> None:
        """Start one of the transport's kernels on the current stream."""
        launch.run(plan, self.device, self._peers, *arguments)

    def digest(self, terms: Terms) -> int:
        """A number for the kernels to compare, which is no `Fault`. Integers hash alike in every process."""
        digest = hash(as_words(terms)) % 2**32 + 2**32
        self._calls[digest] = terms
        return digest

    def raise_if_alarmed(self) -> None:
        """Raise RuntimeError for a failure that the device has got to. It does not wait."""
        if any(words := self._alarm.tolist()):
            top_k = min((terms["K"] for terms in self._calls.values()), default=self.layout.top_k)
            usual_rows = self.layout.max_tokens * top_k
            raise RuntimeError(faults.describe(words, self.rank, self._seconds, self._calls, usual_rows))

    def check_at(self, event: Any) -> None:
        """The same, after waiting for an event."""
        event.synchronize()
        self.raise_if_alarmed()

    def check(self) -> None:
        """The same, after waiting for all that is queued."""
        self.streams.synchronize(self.device)
        self._alarm[:] = self.faults.tolist()
        self.raise_if_alarmed()

    def clear(self) -> None:
        """Forget all signals and faults. No rank's kernels may be running."""
        with torch.inference_mode():  # The pool may have been made in it.
            self._mapping.own.zero_()
            self.found_inf.zero_()
        self.streams.synchronize(self.device)
        self._alarm[:], self._log = 0, CallLog()
