"""Keeping packed documents apart in a layer that carries a state along the tokens."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.sparse.documents import Documents, segments_in

_SHORTEST = 64
"""The recurrences pad a sequence to chunks of this many tokens anyway."""


class PackedRecurrence(nn.Module):
    """A family puts this before the class of a layer whose own forward runs on from one document into the next."""

    def forward(self, hidden_states: Tensor, *arguments: Any, **named: Any) -> Any:
        """The output."""
        if not isinstance(documents := named.get("attention_mask"), Documents):
            return super().forward(hidden_states, *arguments, **named)
        return by_document(partial(super().forward, **named | {"attention_mask": None}), hidden_states, documents)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def by_document(layer: Callable[..., Tensor], hidden: Tensor, documents: Documents, *more: Tensor) -> Tensor:
    """What a causal `layer` gives for each document alone. Those of about one length go through it as one batch.

    The layer takes `hidden` and any `more`, which are all `[batch, t, width]`.
    """
    groups: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for each in segments_in(documents.segments):
        start = each.sequence * hidden.shape[1] + each.first
        groups[(max(each.size, _SHORTEST) - 1).bit_length()].append((start, each.size))
    inputs, outputs, done = [each.flatten(0, 1) for each in (hidden, *more)], [], 0
    places = torch.empty(len(inputs[0]), dtype=torch.int64, device="cpu")
    for group in groups.values():
        starts, sizes = torch.tensor(group, device="cpu")[:, :, None].unbind(1)
        steps = torch.arange(int(sizes.max()), device="cpu")
        rows, is_real = starts + steps.minimum(sizes - 1), steps < sizes  # The last token fills a short row up.
        outputs.append(layer(*(_rows(each, rows) for each in inputs)).flatten(0, 1))
        places[rows[is_real]] = done + is_real.flatten().nonzero()[:, 0]
        done += rows.numel()
    return _rows(torch.cat(outputs), places.view(hidden.shape[:2]))


def _rows(tokens: Tensor, which: Tensor) -> Tensor:
    """Not by indexing, whose backward on a GPU adds up a repeated row's gradients one after another."""
    return tokens.index_select(0, which.flatten().to(tokens.device, non_blocking=True)).view(*which.shape, -1)
