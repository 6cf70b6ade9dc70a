"""The mask and attention functions of a context-parallel model. What they cannot honour, they refuse."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from sparsemesh.hf.parallel.context.batch import PLAN
from sparsemesh.ring.api import ring_attention

_HARMLESS = {"position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"}
"""Tensors that pass through attention on their way elsewhere."""
_KNOWN = {"softcap": "capped scores", "output_attentions": "output_attentions"}


class Causal:
    """What a layer is given in place of its mask. Wrappers would take a tuple or a dataclass apart."""

    def __init__(self, window: int | None) -> None:
        self.window = window

    def __getitem__(self, index: object) -> "Causal":
        """Gemma 4 cuts the mask down to `logits_to_keep` before its layers that share keys."""
        if not isinstance(index, tuple) or any(each not in (slice(None), slice(0, None)) for each in index):
            raise ValueError("ring attention needs all of a shard's queries: leave out logits_to_keep")
        return self


def describe_mask(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Causal:
    """The mask is what eager attention obeys, so it, and not a layer's keyword, says whether there is a window."""
    expected = causal_mask_function if local_size is None else sliding_window_causal_mask_function(local_size)
    if not _same(mask_function, expected):
        raise ValueError(
            "this model's attention mask is more than causal with a window, which ring attention cannot honour: "
            "leave `cp` out of the mesh"
        )
    return Causal(local_size)


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object,
    dropout: float = 0.0, scaling: float | None = None, s_aux: Tensor | None = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`, as `AttentionInterface` asks."""
    if dropout:
        raise ValueError("ring attention has no dropout: set the config's attention_dropout to 0")
    for name, given in kwargs.items():
        if name not in _HARMLESS and (isinstance(given, Tensor) or (name in _KNOWN and given)):
            raise ValueError(f"ring attention cannot honour {_KNOWN.get(name, name)}: do without, or without `cp`")
    if not isinstance(attention_mask, Causal) or PLAN not in kwargs:
        raise ValueError(
            f"{type(module).__name__} has a mask of its own, or is not handed {PLAN}: leave `cp` out of the mesh"
        )
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    window, sinks = attention_mask.window, None if s_aux is None else s_aux.flatten()
    return ring_attention(q, k, v, kwargs[PLAN], causal=True, window=window, scale=scaling, sinks=sinks), None


def _same(one: object, other: object) -> bool:
    """Mask functions are closures, made anew each time. Equal ones have the same code, closed over equal things."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        cells = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other))
        return one.__code__ is other.__code__ and _same(*cells)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, int) and one == other
