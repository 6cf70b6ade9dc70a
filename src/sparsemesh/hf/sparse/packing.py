"""Finding the documents in a call's arguments, as TRL's and transformers' collators mark them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.core.graphs import is_capturing
from sparsemesh.hf.sparse.documents import Documents, documents_from
from sparsemesh.hf.sparse.padding import can_wait, require
from sparsemesh.hf.sparse.releases import cache_in

MARKERS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
_NO_CACHE = "packed documents cannot share a KV cache: pass none, or give each document its own row"
_NOT_READ = (
    "position_ids start anew within a row, and compiled or captured code cannot read where: pass cu_seq_lens_q too, "
    "and compile only the layers, with patch(model, compile=True)"
)


def read_documents(call: Mapping[str, Any], new: Tensor, real: Tensor | None, has_cache: bool) -> Documents | None:
    """Those of the tokens or embeddings `new [batch, t, ...]`, of which some may not be `real`. None if not packed."""
    if markers := [name for name in MARKERS if call.get(name) is not None]:
        if has_cache:
            raise ValueError(f"{markers[0]} was given, and {_NO_CACHE}")
        marked: Documents = _from_markers(call, new, real)
        return marked
    positions = call.get("position_ids")
    if positions is None or new.shape[1] < 2:
        return None
    begins = restarts(positions.to(new.device), is_bare=call.get("attention_mask") is None and not has_cache)
    if real is not None:
        begins = begins & real[:, 1:] & real[:, :-1]
    if has_cache or not can_wait(new):
        require(~begins.any(), f"position_ids start anew within a row, and {_NO_CACHE}" if has_cache else _NOT_READ)
        return None
    return _documents(begins, new, real) if begins.any() else None


def refuse_documents(message: str, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook on a stack of layers that keeps transformers' attention, in which packed documents would meet."""
    call = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
    new = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if new is None or cache_in(call) is not None:
        return
    if (documents := read_documents(call, new, None, has_cache=False)) is not None:
        mask, begins = call.get("attention_mask"), documents.origins.diff() != 0
        if isinstance(mask, Tensor) and mask.shape == new.shape[:2]:
            begins = begins & (mask[:, 1:] * mask[:, :-1] != 0).to(begins.device)
        require(~begins.any(), message)


def restarts(positions: Tensor, is_bare: bool) -> Tensor:
    """`[batch or 1, t - 1]`: which tokens begin a document.

    With no mask, transformers takes any jump for that. Time, height and width go back and forth within an image.
    """
    if positions.dim() == 3 and len(positions) != 4:
        return (positions[:, :, 1:] == 0).all(0)
    text = positions[0] if positions.dim() == 3 else positions
    return text.diff() != 1 if is_bare else (text[:, 1:] == 0) | (text.diff() < 0)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _from_markers(call: Mapping[str, Any], new: Tensor, real: Tensor | None) -> Documents:
    if is_capturing(new.device):
        raise ValueError("cu_seq_lens_q and seq_idx are read on the host, which a CUDA graph cannot do: capture none")
    for_queries, for_keys, numbers = (call.get(name) for name in MARKERS)
    batch, tokens = new.shape[:2]
    if for_queries is None and for_keys is None:
        if not isinstance(numbers, Tensor) or numbers.shape != (batch, tokens):
            raise ValueError(f"seq_idx must be a tensor of [{batch}, {tokens}]: give each token its document's number")
        return _documents(numbers.to(new.device).diff() != 0, new, real)
    bounds, *others = (torch.as_tensor(each).tolist() for each in (for_queries, for_keys) if each is not None)
    if others and others != [bounds]:
        raise ValueError("cu_seq_lens_k differs from cu_seq_lens_q, and a document attends to itself: give the same")
    is_list = isinstance(bounds, list) and bounds and all(type(each) is int for each in bounds)
    if not is_list or bounds[0] != 0 or bounds[-1] != batch * tokens or any(a > b for a, b in pairwise(bounds)):
        raise ValueError(
            f"cu_seq_lens_q must rise from 0 to {batch * tokens}, got {str(bounds)[:80]}: give the running sum of the "
            "documents' lengths, with a 0 in front, over all the rows laid end to end"
        )
    starts = torch.zeros(batch * tokens + 1, dtype=torch.bool, device="cpu")
    starts[bounds] = True
    starts = starts[:-1].view(batch, tokens)
    if not starts[:, 0].all():
        raise ValueError(f"cu_seq_lens_q has a document that spans two rows: give it every multiple of {tokens}")
    return _documents(starts[:, 1:].to(new.device), new, real)


def _documents(begins: Tensor, new: Tensor, real: Tensor | None) -> Documents:
    if real is not None:
        begins = begins | (real[:, 1:] != real[:, :-1])
    return documents_from(F.pad(begins, (1, 0), value=True).expand(new.shape[0], -1))
