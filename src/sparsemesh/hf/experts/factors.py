"""LoRA's factors, on their way from PEFT's wrappers to the experts that they wrap."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.notices import warn_once
from sparsemesh.moe.lora import LoRA

stay_whole = ContextVar("stay_whole", default=False)
"""Set while a loader that knows only PEFT's shapes fills new factors. They are spread afterwards."""


class Term(NamedTuple):
    """`scale * b @ a` for each expert, with `a [E, r, in]` and `b [E, out, r]`."""

    a: Tensor
    b: Tensor
    scale: float


def summed(terms: Sequence[Term]) -> Term:
    """One term whose rank is the sum of theirs. A single one is not copied."""
    if len(terms) == 1:
        return terms[0]
    # In 16 bits, folding the scale in would round B once more.
    scaled = [each.b.to(torch.promote_types(each.b.dtype, torch.float32)) * each.scale for each in terms]
    return Term(torch.cat([each.a for each in terms], 1), torch.cat(scaled, 2), 1.0)


class Factors:
    """The terms of one call, by the name of their matrix.

    They travel as a keyword argument, so no module holds state that another thread or a recomputation could meet. This
    is no tuple or dataclass, since the hooks of FSDP2 and accelerate would look into those, and cast or copy.
    """

    def __init__(self) -> None:
        self.terms: dict[str, Term] = {}
        self.is_taken = False

    def take(self, first: str, down: str) -> LoRA:
        """The op's argument, given the names of the two matrices."""
        self.is_taken = True
        absent = (None, None, 1.0)
        first_a, first_b, first_scale = self.terms.get(first, absent)
        down_a, down_b, down_scale = self.terms.get(down, absent)
        return LoRA(first_a, first_b, down_a, down_b, (first_scale, down_scale))


def warn_of_merging(cause: str) -> None:
    """Say that an adapter takes PEFT's own path."""
    warn_once(f"PEFT adds this adapter to a copy of the experts at every call, which is slower: {cause}")


def cannot_unpack(cause: str) -> ValueError:
    """The error where PEFT's own path would add the adapter to codes."""
    return ValueError(f"this adapter cannot run on quantized experts: {cause}")


def cannot_spread(cause: str) -> ValueError:
    """The error where PEFT's own path is no way out."""
    return ValueError(f"this adapter cannot run on experts that are spread over ranks: {cause}")
