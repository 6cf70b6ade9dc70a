"""Checking a patched model's arguments, and keeping transformers from building a mask for every pair of tokens.

The models take a dict of masks, by layer type, as already prepared, and hand each entry to its layers unread.
"""

from typing import Any

from torch import Tensor

from sparsemesh.hf.sparse.cache import check_cache
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.packing import MARKERS, read_documents
from sparsemesh.hf.sparse.padding import Layout, Padding, read_padding
from sparsemesh.hf.sparse.releases import SPARSE, cache_in

_FOR_FLASH = (*MARKERS, "max_length_q", "max_length_k")


def masks_for_generate(
    family: Family, config: Any, inputs_embeds: Tensor, attention_mask: Any, **named: Any
) -> dict[str, Any]:
    """The prepared masks. `generate` calls this outside its compiled step, whose shapes then stay the same."""
    cache = cache_in(named)
    padding = read_padding(attention_mask, inputs_embeds, cache, family.keeps_every_token)
    return _masks(padding) | family.more_masks(config, inputs_embeds, attention_mask, cache)


def _masks(layout: Layout) -> dict[str, Any]:
    """Context parallelism keeps the documents of a recurrence apart by itself."""
    recurrent = layout.real if isinstance(layout, Padding) else None if layout.plan else layout
    return {SPARSE: layout, "full_attention": layout, "sliding_attention": layout, "linear_attention": recurrent}


def before_forward(
    family: Family, positional: tuple[str, ...], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    """A hook on the stack of layers, which refuses what cannot be honoured and prepares the masks."""
    if len(args) > len(positional):
        raise TypeError(f"{type(decoder).__name__} takes up to {len(positional)} positional arguments: name the rest")
    kwargs = dict(zip(positional, args, strict=False)) | kwargs
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise ValueError("sparse attention never forms the weights: leave output_attentions off, or do not patch")
    if kwargs.get("is_causal", getattr(decoder.config, "is_causal", True)) is False:
        raise ValueError("sparse attention is always causal: leave is_causal on, or do not patch")
    family.check_call(decoder)
    ids, mask, cache = kwargs.get("input_ids"), kwargs.get("attention_mask"), cache_in(kwargs)
    if cache is not None:
        check_cache(cache, family.keeps_every_token)
    new = kwargs.get("inputs_embeds") if ids is None else ids
    if new is None:  # The model says so itself.
        return (), kwargs
    if isinstance(mask, Documents):
        return (), _packed(kwargs, mask)
    if not (isinstance(mask, dict) and isinstance(mask.get(SPARSE), Padding)):
        mask = masks_for_generate(family, decoder.config, new, mask, cache=cache)
    documents = read_documents(kwargs, new, mask[SPARSE].real, has_cache=cache is not None)
    return (), kwargs | {"attention_mask": mask} if documents is None else _packed(kwargs, documents)


def _packed(kwargs: dict[str, Any], documents: Documents) -> dict[str, Any]:
    kwargs = {name: given for name, given in kwargs.items() if name not in _FOR_FLASH}
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = documents.rows - documents.own_origins()
    return kwargs | {"attention_mask": _masks(documents), "use_cache": False}
