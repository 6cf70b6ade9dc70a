"""A padding mask, reduced to where each sequence starts and which of the new tokens are real."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.graphs import is_capturing
from sparsemesh.hf.sparse.cache import cached_padding
from sparsemesh.hf.sparse.documents import Documents

_RECORD = "_sparsemesh_padded_sides"
_LONGEST_ON_DEVICE = 254
"""On a GPU, torch refuses an assertion with a longer message, even one that holds."""
_MISFIT = (
    "attention_mask must cover the cached tokens, as it did before, and the new ones, with one unbroken run of ones "
    "in each row: sparse attention cannot skip holes, so pad on the left to generate. If a prompt holds the pad "
    "token, give generate the mask, or it takes that token for a hole. With prompt tuning, which puts "
    "its prompt before the padding, instead train padded on the right, and generate without padding"
)


class Padding(NamedTuple):
    """What the attention layers get in place of a `[batch, 1, t, tokens]` mask."""

    start: Tensor | None = None
    """`[batch]`: the padding before each sequence. None if there is none."""
    real: Tensor | None = None
    """`[batch, t]`: which new tokens are not padding. None if all are real."""
    on_right: bool = False
    """Whether some sequence is known to have ended."""

    def contiguous(self) -> "Padding":
        """In some releases, `generate` calls this on every prepared mask."""
        return self

    def record(self, cache: Any) -> None:
        """Note on the host which sides are padded, so that a decode step need not ask the device."""
        setattr(cache, _RECORD, (self.start is not None, self.on_right))


Layout = Padding | Documents
"""How the sequences lie in the rows of a batch."""


def require(holds: Tensor, message: str, *, wait: bool = True) -> None:
    """Raise unless `holds`. Where the host cannot or should not wait for the answer, the device asserts it."""
    if not (wait and can_wait(holds)):
        torch._assert_async(holds, message.partition(". ")[0][:_LONGEST_ON_DEVICE])
    elif not holds:
        raise ValueError(message)


def _is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may read it now."""
    return not (torch.compiler.is_compiling() or is_capturing(tensor.device))


def read_padding(mask: Tensor | None, new: Tensor, cache: Any, is_marked: bool) -> Padding:
    """Check and reduce `mask [batch, cached + t]`, for the tokens or embeddings `new [batch, t, ...]`.

    If the KV cache `is_marked` where it was padded, the mask is held to that.
    """
    seen = 0 if cache is None else cache.get_seq_length()
    is_empty = not isinstance(seen, Tensor) and seen == 0  # A cache that was reset still has its record.
    was_left, was_right = (False, False) if is_empty else getattr(cache, _RECORD, (False, False))
    if mask is None:
        if was_left or was_right:
            require(torch.as_tensor(seen == 0), "the KV cache holds padding: pass attention_mask with every call")
        return Padding()
    batch, tokens = new.shape[:2]
    _check_shape(mask, batch, seen + tokens)
    mask = mask.to(new.device, torch.bool)
    seen = seen.to(new.device) if isinstance(seen, Tensor) else seen
    width, end = mask.shape[1], seen + tokens
    start = (mask.cumsum(1) == 0).sum(1).clamp(max=end)
    real = mask[:, (torch.arange(tokens, device=mask.device) + seen).clamp(max=width - 1)]
    runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    fits = (runs <= 1).all() & (end <= width)
    if not (was_left or was_right):
        fits &= (start == 0).all() | (seen == 0)
    elif is_marked:
        fits &= _is_as_cached(mask, seen, cache)
    # Holes come from decoding after right padding. Only then is a clear error worth a wait in a decode step.
    is_decoding = tokens == 1 and hasattr(cache, _RECORD) and not was_right
    require(fits, _MISFIT, wait=not is_decoding or _is_free_to_read(mask))
    if is_decoding or not can_wait(mask):
        # A static cache may have been reset since the record was made.
        is_flush = is_decoding and not was_left and not isinstance(seen, Tensor) and seen > 0
        return Padding(None if is_flush else start, real, was_right)
    left, right = torch.stack(((start > 0).any(), (~real[:, -1] & (start < end)).any())).tolist()
    return Padding(start if left else None, real if left or right else None, right)


def _is_as_cached(mask: Tensor, seen: int | Tensor, cache: Any) -> Tensor:
    """The indexer's keys are stored from each sequence's first real token, so that cannot move afterwards."""
    hidden = cached_padding(cache)[:, : mask.shape[1]].to(mask.device)
    is_new = torch.arange(hidden.shape[1], device=mask.device) >= seen
    return ((hidden != mask[:, : hidden.shape[1]]) | is_new).all()


def _check_shape(mask: Tensor, batch: int, tokens: int | Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        found = f"{mask.dim()}D" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask is {found}, and sparse attention takes only padding: pass a [batch, tokens] mask. "
            "If generate made this one, patch the model that you call generate on"
        )
    if mask.shape[0] != batch or (not isinstance(tokens, Tensor) and mask.shape[1] < tokens):
        raise ValueError(
            f"attention_mask must be [{batch}, {int(tokens)}], got {list(mask.shape)}: "
            "give it a column for every cached token and every new one"
        )
