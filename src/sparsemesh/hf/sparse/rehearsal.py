"""Trying `patch` on a miniature of a model, under a release of transformers that no test has seen.

Such a release may compute something else under the same names, which only the numbers would show.
"""

import copy
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache

from sparsemesh.hf.sparse.families import stock_class
from sparsemesh.hf.sparse.family import Family

Convert = Callable[[nn.Module, dict[nn.Module, Family]], object]
_SMALL = {
    "vocab_size": 64, "pad_token_id": 0, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2,
    "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "linear_num_heads": 1, "linear_head_dim": 8,
    "index_n_heads": 32,  # With few heads, scores would tie at 0.
    "output_attentions": False, "output_router_logits": False, "return_dict": True, "is_causal": True,
}  # fmt: skip
_POSITIONAL = [
    ("input_ids", "attention_mask", "position_ids", cache, "inputs_embeds", "use_cache", *more)
    for cache in ("cache", "past_key_values")
    for more in ((), ("ple_input_ids",))
]
_KNOWN = {
    "self",
    "hidden_states",
    "position_embeddings",
    "prev_topk_indices",
    "shared_kv_states",
    "index_pool",
    "kwargs",
}


def rehearse(family: Family, config: Any, convert: Convert) -> None:
    """Raise unless `convert` leaves the outputs of a small model, with this config's other settings, as they are."""
    # Autocast and the default device are per thread, so a new one has neither.
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
        torch.default_generator.manual_seed(0)
        thread.submit(_compare, family, _shrunk(family, config), convert).result()


def _shrunk(family: Family, config: Any) -> Any:
    """With one layer of each kind, and no experts, whose activation is checked at every call."""
    small, depth = copy.deepcopy(config), config.num_hidden_layers
    small.mlp_layer_types = ["dense"] * depth
    lists = {name: each for name, each in vars(small).items() if name.endswith("_types") and each}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=False)))
    by_layer = dict(zip(lists, map(list, zip(*kinds, strict=True)), strict=True))
    top_k = 4 * getattr(config, "index_kpool", 1)
    small.update(_SMALL | by_layer | {"num_hidden_layers": len(kinds), "index_topk": top_k})
    small.update(family.miniature(small))
    small._attn_implementation = "eager"
    return small


def _check_arguments(family: Family) -> None:
    """Ours take `**named`, so a new argument would be dropped without a word."""
    if (names := family.positional()) not in _POSITIONAL:
        raise TypeError(f"{family.decoder.__name__} takes {', '.join(names)}")
    stock: Any
    for stock in map(stock_class, family.layers):
        new = set(inspect.signature(stock.forward).parameters) - _KNOWN - set(names)
        if new and stock.__name__.endswith("Attention") and not stock.__name__.endswith("LinearAttention"):
            raise TypeError(f"{stock.__name__} takes {', '.join(sorted(new))}")


def _in_pieces(model: nn.Module, ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
    """A prefill and two decode steps. The two rows change places before each, as beams do."""
    length, parts = ids.shape[1], list[Tensor]()
    for start, end in pairwise((0, length - 2, length - 1, length)):
        if start:
            cache.reorder_cache(torch.tensor([1, 0]))
            ids, mask, parts = ids.flip(0), mask.flip(0), [part.flip(0) for part in parts]
        parts.append(model(ids[:, start:end], mask[:, :end], None, cache).last_hidden_state)
    return torch.cat(parts, 1)


@torch.no_grad()
def _compare(family: Family, config: Any, convert: Convert) -> None:
    _check_arguments(family)
    stock = family.decoder(config).float().eval()
    for parameter in stock.parameters():  # Some start as constants, which would hide their neglect.
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    ours = copy.deepcopy(stock)
    convert(ours, {ours: family})
    length = 3 * config.index_topk + 2
    ids, mask = torch.randint(config.vocab_size, (2, length)), torch.arange(length) >= torch.tensor([[0], [3]])
    expected = stock(ids, mask.long(), use_cache=False).last_hidden_state[mask]
    outputs = {
        "no cache": ours(ids, mask, use_cache=False).last_hidden_state,
        "a DynamicCache": _in_pieces(ours, ids, mask, DynamicCache(config=config)),
        "a StaticCache": _in_pieces(ours, ids, mask, StaticCache(config, length)),
    }
    for way, found in outputs.items():
        if not (found[mask] - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise ValueError(f"with {way}, a small {family.decoder.__name__} gave other outputs once patched")
