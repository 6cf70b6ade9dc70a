"""What the ranks of an `ExpertParallel` must agree on, and the all-to-alls in which they compare it."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.agreement import Terms, as_words, check_agreement
from sparsemesh.moe.problem import Call
from sparsemesh.moe.weights import Experts

Table = list[list[int]]
"""A row of numbers for each rank."""

PIECES = 12
"""Dispatched tokens are counted in this many ranges, before the ranks know how many exchanges to make of them."""
DISPATCHED, SLOTS, COLUMNS = 2, 2 + PIECES, 2 + 2 * PIECES
"""What a rank tells another in a call: the digest of its terms, and how many slots it has in all. Then for each
piece, the tokens that it dispatches to that rank; and then for each piece, those tokens' slots with an expert there."""

_NAMES = (
    "H", "I", "K", "the activation", "the dtype", "fp8", "expert_weights' dtype",
    "x.requires_grad", "expert_weights.requires_grad", "whether any gradient is needed",
)  # fmt: skip
REFUSED = dict.fromkeys(_NAMES, "")
"""The terms of a rank that cannot take its own arguments."""


def terms_of(call: Call, experts: Experts[Tensor], top_k: int) -> Terms:
    """Backward is a collective too, so what it will send is part of them."""
    (_, *widths), needed, kind = experts.sizes, call.needed, experts.activation.kind
    values = (*widths, top_k, kind, call.dtype, experts.fp8, call.weights_dtype, needed.x, needed.weights, call.trains)
    return dict(zip(_NAMES, values, strict=True))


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
    words = as_words(terms)
    outbound = torch.cat([upload(words, device).expand(group.size(), -1), *notes], dim=1)
    inbound = torch.empty_like(outbound)
    dist.all_to_all_single(inbound, outbound, group=group)
    sent, received = torch.stack([outbound, inbound]).tolist()
    if any(words):
        check_agreement("ExpertParallel", terms, [row[: len(words)] for row in received])
    return [row[len(words) :] for row in sent], [row[len(words) :] for row in received]


def digest_of(terms: Terms) -> int:
    """It fits int32."""
    return _digest(as_words(terms))


@lru_cache(maxsize=256)
def _digest(words: tuple[int, ...]) -> int:
    return zlib.crc32(repr(words).encode()) >> 1


def send_counts(group: dist.ProcessGroup, table: Tensor) -> None:
    """`table` is int32 `[2, P, COLUMNS]`. Send its first half, and receive the second."""
    sent, received = table.unbind()
    dist.all_to_all_single(received, sent, group=group)


def read_counts(group: dist.ProcessGroup, terms: Terms, table: Tensor) -> tuple[Table, Table]:
    """Wait for both halves, and `agree`. The terms themselves travel only if their digests differ, to say how."""
    sent, received = table.tolist()
    if any(row[0] != sent[0][0] for row in received):
        agree(group, table.device, terms)
    return sent, received


def meet(group: dist.ProcessGroup, device: torch.device, terms: Terms) -> None:
    """`agree`, where other ranks may be in a call."""
    table = torch.full((2, group.size(), COLUMNS), digest_of(terms), dtype=torch.int32, device=device)
    send_counts(group, table)
    read_counts(group, terms, table)
