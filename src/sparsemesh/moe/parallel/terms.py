"""What the ranks must agree on, and how they find out that they do not."""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.moe.parallel.call import Call

Terms = Mapping[str, str]
Table = list[list[int]]
"""A row of numbers for each rank."""

_WORDS = 3
"""Of one term's text."""
_NAMES = (
    "H", "I", "K", "the activation", "the dtype", "expert_weights' dtype",
    "x.requires_grad", "expert_weights.requires_grad", "whether any gradient is needed",
)  # fmt: skip
REFUSED = dict.fromkeys(_NAMES, "")
"""The terms of a rank that cannot take its own arguments."""


def terms_of(call: Call, down: Tensor, top_k: int) -> Terms:
    """Backward is a collective too, so what it will send is part of them."""
    needed = call.needed
    values = (*down.shape[1:], top_k, call.function[0], call.dtype, call.weights_dtype, *needed[:2], any(needed))
    return {name: str(value).removeprefix("torch.") for name, value in zip(_NAMES, values, strict=True)}


def refusal(rank: int) -> str:
    """What the others are told of a rank that raised an error of its own."""
    return f"rank {rank} of the group refused its arguments to ExpertParallel; its own error says why"


@lru_cache(maxsize=256)
def _encoded(values: tuple[str, ...]) -> list[int]:
    text = b"".join(struct.pack(f"{8 * _WORDS}s", value.encode()) for value in values)
    return list(struct.unpack(f"{_WORDS * len(values)}q", text))


def _decoded(words: list[int]) -> list[str]:
    texts = struct.iter_unpack(f"{8 * _WORDS}s", struct.pack(f"{len(words)}q", *words))
    return [text.rstrip(b"\0").decode() for (text,) in texts]


def _disagreement(names: list[str], everyones: Table) -> str:
    if refusing := [rank for rank, words in enumerate(everyones) if not any(words)]:
        return refusal(refusing[0])
    rank = next(rank for rank, words in enumerate(everyones) if words != everyones[0])
    pairs = zip(names, _decoded(everyones[0]), _decoded(everyones[rank]), strict=True)
    name, first, other = next(pair for pair in pairs if pair[1] != pair[2])
    return (
        f"the ranks disagree on {name}: rank 0 of the group has {first}, and rank {rank} has {other}; "
        "give ExpertParallel the same on every rank"
    )


def upload(numbers: Sequence[int], device: torch.device) -> Tensor:
    """int64 on the device, without waiting for the work that is queued there."""
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def agree(
    group: dist.ProcessGroup, device: torch.device, terms: Terms, notes: Sequence[Tensor] = ()
) -> tuple[Table, Table]:
    """Raise ValueError on every rank unless all have these terms. It is one all-to-all, and one wait for the device.

    A rank whose terms are all empty has an error of its own to raise, and gets none here. `notes` are int64 `[P, n]`,
    with a row for each rank. It returns them side by side: those that were sent, and those that were received.
    """
    words = _encoded(tuple(terms.values()))
    outbound = torch.cat([upload(words, device).expand(group.size(), -1), *notes], dim=1)
    inbound = torch.empty_like(outbound)
    dist.all_to_all_single(inbound, outbound, group=group)
    sent, received = torch.stack([outbound, inbound]).tolist()
    everyones = [row[: len(words)] for row in received]
    if any(words) and any(theirs != words for theirs in everyones):
        raise ValueError(_disagreement(list(terms), everyones))
    return [row[len(words) :] for row in sent], [row[len(words) :] for row in received]


def meeting_place(group: dist.ProcessGroup) -> torch.device:
    """A device on which the group can talk, for when no tensor says which."""
    has_gpu = "nccl" in dist.get_backend_config(group)
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
