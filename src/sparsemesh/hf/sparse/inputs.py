"""Checking a patched model's arguments, and keeping transformers from building a mask for every pair of tokens.

The models take a dict of masks, by layer type, as already prepared, and hand each entry to its layers unread.
"""

from typing import Any

from torch import Tensor

from sparsemesh.hf.sparse.cache import check_cache
from sparsemesh.hf.sparse.padding import Padding, read_padding, require
from sparsemesh.hf.sparse.releases import CACHE, SPARSE, cache_in

POSITIONAL = ("input_ids", "attention_mask", "position_ids", CACHE, "inputs_embeds", "use_cache")
_PACKED = "sparse attention cannot keep packed sequences apart: give each its own row, with padding"


def masks_for_generate(inputs_embeds: Tensor, attention_mask: Any, **named: Any) -> dict[str, Any]:
    """The prepared masks. `generate` calls this outside its compiled step, whose shapes then stay the same."""
    padding = read_padding(attention_mask, inputs_embeds, cache_in(named))
    return {SPARSE: padding, "linear_attention": padding.real}


def before_forward(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
    """A hook on the stack of layers, which refuses what cannot be honoured and prepares the masks."""
    if len(args) > len(POSITIONAL):
        raise TypeError(f"{type(decoder).__name__} takes up to {len(POSITIONAL)} positional arguments: name the rest")
    kwargs = dict(zip(POSITIONAL, args, strict=False)) | kwargs
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise ValueError("sparse attention never forms the weights: leave output_attentions off, or do not patch")
    if kwargs.get("is_causal", getattr(decoder.config, "is_causal", True)) is False:
        raise ValueError("sparse attention is always causal: leave is_causal on, or do not patch")
    if any(kwargs.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")):
        raise ValueError(f"cu_seq_lens or seq_idx was given, and {_PACKED}")
    ids, mask, positions, _, embeddings, _ = (kwargs.get(name) for name in POSITIONAL)
    cache = cache_in(kwargs)
    if cache is not None:
        check_cache(cache)
    elif positions is not None and mask is None:
        require((positions.diff() == 1).all(), f"position_ids are not consecutive, and {_PACKED}")
    new = embeddings if ids is None else ids
    if new is not None and not (isinstance(mask, dict) and isinstance(mask.get(SPARSE), Padding)):
        kwargs["attention_mask"] = masks_for_generate(new, mask, **{CACHE: cache})
    return (), kwargs
