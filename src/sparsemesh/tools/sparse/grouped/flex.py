"""FlexAttention on the selection of a call whose blocks count from token 0."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemesh.sparse.grouped.problem import Grouped

_TILE = 128
_OPTIONS: dict[str, dict[str, int] | None] = {
    "FlexAttention": None,
    "FlexAttention, small tiles": {
        "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_M1": 32, "BLOCK_N1": 64, "BLOCK_M2": 64, "BLOCK_N2": 32, "num_stages": 2,
    },
}  # fmt: skip
"""A mask that is read from memory takes shared memory too, so the default tiles may not be the best, or not fit."""


def _block_mask(call: Grouped) -> Any:
    """It skips the tiles that no query sees, and does not mask those that all see whole."""
    from torch.nn.attention.flex_attention import BlockMask

    (batch, queries, lists, _), tokens, block = call.lists.shape, call.k.shape[1], call.block
    blocks, group, first = -(-tokens // block), call.q.shape[2] // lists, tokens - queries
    table = torch.zeros(batch, lists, queries, blocks + 1, dtype=torch.bool, device=call.q.device)
    table = table.scatter_(3, call.lists.transpose(1, 2).long() % (blocks + 1), True)[..., :blocks].contiguous()

    def is_seen(sequence: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        listed = table[sequence, head // group if lists > 1 else 0, query, key // block if block > 1 else key]
        return listed & (key <= query + first) if block > 1 else listed

    keys, counts = torch.arange(tokens, device=table.device), []
    for rows in torch.arange(queries, device=table.device).split(_TILE):
        seen = table[:, :, rows][..., keys // block] & (keys <= rows[:, None] + first)
        counts.append(F.pad(seen, (0, -tokens % _TILE)).unflatten(3, (-1, _TILE)).sum((2, 4)))
    count = torch.stack(counts, 2).repeat_interleave(group if lists > 1 else 1, 1)
    kinds = ((count > 0) & (count < _TILE**2)).int(), (count == _TILE**2).int()
    listed: list[Any] = [
        each for kind in kinds for each in (kind.sum(3).int(), (-kind).argsort(dim=3, stable=True).int())
    ]
    some, which, whole, which_whole = listed
    return BlockMask.from_kv_blocks(some, which, whole, which_whole, _TILE, is_seen, (queries, tokens))


def flex_variants(call: Grouped) -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    """Functions of q, k and v. They are compiled, except on a CPU."""
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # Past its limit of recompilations, torch would run the unfused version.
    flex: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True) if call.q.is_cuda else flex_attention
    mask = _block_mask(call)

    def attend(options: dict[str, int] | None, *qkv: Tensor) -> Tensor:
        by_head = (each.transpose(1, 2) for each in qkv)
        out: Tensor = flex(*by_head, block_mask=mask, scale=call.scale, enable_gqa=True, kernel_options=options)
        return out.transpose(1, 2)

    return {name: partial(attend, options) for name, options in _OPTIONS.items()}
