"""What differs among transformers' releases in the models with sparse attention, told by what is there."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, STATIC_LAYER_TYPE_MAPPING

SPARSE = "indexed_attention" if "indexed_attention" in DYNAMIC_LAYER_TYPE_MAPPING else "deepseek_sparse_attention"
"""The layer type, which is also the key of those layers' mask."""
DYNAMIC_LAYER: Any = DYNAMIC_LAYER_TYPE_MAPPING[SPARSE]
STATIC_LAYER: Any = STATIC_LAYER_TYPE_MAPPING[SPARSE]

_HAS_STREAMS = hasattr(DYNAMIC_LAYER, "update_compressed_states")
"""Whether a cache layer keeps tensors by name, and not one for the indexer. They too are cropped and reordered."""
_STREAM = "indexer"


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """The KV cache among a call's keywords, or None. Releases that renamed it still take the old name."""
    return arguments.get("past_key_values") if arguments.get("cache") is None else arguments["cache"]


def index_rows(layer: Any) -> Tensor | None:
    """What a cache layer holds for the indexer, if anything."""
    rows: Tensor | None = layer.compressed_states.get(_STREAM) if _HAS_STREAMS else layer.indexer_keys
    return rows


def set_index_rows(layer: Any, rows: Tensor) -> None:
    """Replace what a dynamic layer holds for the indexer."""
    if _HAS_STREAMS:
        layer.compressed_states = layer.compressed_states | {_STREAM: rows}  # A shallow copy shares the old dict.
        return
    if not layer.is_indexer_initialized:
        layer.lazy_initialization_indexer(rows)
    layer.indexer_keys = rows


def write_index_rows(layer: Any, rows: Tensor, seen: int | Tensor) -> Tensor:
    """Write `rows [batch, t, width]` after the first `seen` of a static layer's, and return them all."""
    if not _HAS_STREAMS:
        updated: Tensor = layer.update_indexer(rows)
        return updated
    held = index_rows(layer)
    if held is None:
        held = layer.compressed_states[_STREAM] = rows.new_zeros(rows.shape[0], layer.max_cache_len, rows.shape[2])
        if not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(held)  # Or a CUDA graph would copy it at every step.
    return held.index_copy_(1, torch.arange(rows.shape[1], device=rows.device) + seen, rows)


def stock_causal_mask(tokens: int, device: torch.device) -> Tensor:
    """What an unpatched layer takes for one whole sequence: the tokens before each, counted or as a square."""
    if hasattr(masking_utils, "create_compression_mask"):
        return torch.arange(tokens + 1, device=device)[None]
    return torch.ones(1, 1, tokens, tokens, dtype=torch.bool, device=device).tril_()
