"""What a shard carries of its whole batch, so that the model can check the batch without leaving the GPU idle."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sparsemesh.core.groups import all_gather_single, meeting_place
from sparsemesh.ring.plan import SequencePlan

IGNORED = -100
_FAULTS = (
    "attention_mask hides tokens that come before real ones, which context parallelism cannot honour: "
    "pad on the right, or pack the documents",
    f"labels has targets on tokens that attention_mask hides: set them to {IGNORED}",
)
_ODD = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def without_waiting(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class ShardMask:
    """A shard's `attention_mask`. A context-parallel model takes it apart, and any other model fails on it.

    Attributes:
        whole: The batch's mask, or None.
        own: This rank's columns of that.
        layout: What decides the ring's messages.
    """

    def __init__(self, batch: Mapping[str, Tensor], mask: Tensor | None, places: Tensor, plan: SequencePlan) -> None:
        self.whole, self.own = mask, None if mask is None else mask.index_select(1, places.to(mask.device))
        self.layout = hash((plan.local.fingerprint, *(each.shape for each in batch.values())))
        faults = _faults(mask, batch.get("shift_labels"), places.device)
        if faults.is_cpu:
            _raise_first(faults.tolist())
        digest = _digest([*batch.values(), *([] if mask is None else [mask])], places.device) ^ self.layout
        # Exact in float64. A simulation on shapes alone reads floats as NaN, and cannot read integers at all.
        self._facts = torch.cat((faults, digest[None] >> 11)).double()

    def compare(self, plan: SequencePlan) -> Callable[[], None]:
        """Start to compare with the other ranks. The result waits for that alone, and raises on every rank."""
        facts = without_waiting(self._facts, meeting_place(plan.group))
        gathered = facts.new_empty(plan.group.size() * len(facts))
        all_gather_single(gathered, facts, group=plan.group)
        arrival = None
        if gathered.is_cuda:
            stream = torch.cuda.current_stream(gathered.device)
            gathered, arrival = gathered.to("cpu", non_blocking=True), stream.record_event()

        def finish() -> None:
            if arrival is not None:
                arrival.synchronize()
            first, *others = gathered.view(-1, len(facts)).tolist()
            if rank := next((rank for rank, each in enumerate(others, 1) if abs(each[-1] - first[-1]) > 0), 0):
                raise ValueError(
                    f"ranks 0 and {rank} of `cp` gave shard_batch different batches, and must give it the same: "
                    "divide the data, and seed its shuffling, by the mesh's other dimensions only"
                )
            for each in (first, *others):
                _raise_first(each)

        return finish

    def to(self, *_: Any, **__: Any) -> Self:
        """Trainers move whatever can be moved."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.__getitem__(name)

    def __getitem__(self, _: object) -> NoReturn:
        raise ValueError(
            "this batch is from shard_batch, and only a context-parallel model can take it: call "
            "sparsemesh.hf.parallelize with a mesh that has 'cp', and then the model itself, not its forward"
        )


def _faults(mask: Tensor | None, targets: Tensor | None, device: torch.device) -> Tensor:
    """Under a causal mask, no real token sees padding on its right. So that can stay, if nothing is learned from it."""
    if mask is None:
        return torch.zeros(len(_FAULTS), dtype=torch.int64, device=device)
    hidden = without_waiting(mask, device) == 0
    has_holes = (hidden[:, :-1] & ~hidden[:, 1:]).any()
    is_learned = torch.zeros_like(hidden) if targets is None else without_waiting(targets, device) != IGNORED
    return torch.stack((has_holes, (hidden & is_learned).any())).long()


def _raise_first(faults: list[float]) -> None:
    for message, holds in zip(_FAULTS, faults, strict=False):
        if holds > 0:
            raise ValueError(message)


def _digest(batch: list[Tensor], device: torch.device) -> Tensor:
    """A hash of every value and its place, in arithmetic that wraps around."""
    tensors = (without_waiting(each.detach(), device) for each in batch)
    words = (
        x.sum(-1, dtype=torch.float32).view(torch.int32) if x.is_floating_point() and x.dim() > 2 else x
        for x in tensors
    )
    values = torch.cat([each.flatten().long() for each in words])
    mixed = (values + torch.arange(len(values), device=device) * _ODD[0]) * _ODD[1]
    return ((mixed ^ (mixed >> 32)) * _ODD[0]).sum()
