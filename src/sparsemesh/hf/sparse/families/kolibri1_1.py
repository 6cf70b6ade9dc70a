"""Kolibri 1.1. Between sliding layers it attends to chosen tokens, whose keys and values are rounded to NVFP4.

The KV cache holds them rounded. Its rows for the indexer are the first KV head's keys as they were.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.models.kolibri1_1 import modeling_kolibri1_1 as stock

from sparsemesh.hf.sparse.attention import check_call
from sparsemesh.hf.sparse.cache import add_index_rows, check_index_rows
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.grouped_attention import has_indexed_layers, heads_of, hold
from sparsemesh.hf.sparse.indexer import Indexer, take
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.releases import SPARSE, cache_in
from sparsemesh.hf.sparse.rotary import Angles, rotate
from sparsemesh.hf.sparse.sharing import check_checkpoints, share, shared_by
from sparsemesh.hf.sparse.shortlist import select_shortlisted, shortlist_blocks
from sparsemesh.hf.sparse.stretches import segments_of
from sparsemesh.hf.sparse.windows import Places, places_of, slide_cache, sliding_attention
from sparsemesh.selection.api import MAX_POOL
from sparsemesh.sparse.grouped.api import grouped_sparse_attention


def _rounded(x: Tensor) -> Tensor:
    """The gradient passes straight through."""
    rounded: Tensor = stock.nvfp4_fake_quantize(x.detach()) + (x - x.detach())
    return rounded


class SparseKolibriIndexer(Indexer, stock.Kolibri1_1Indexer):
    """It has no parameters, and scores the first KV head's keys with some of that head's own queries."""

    @torch.no_grad()
    def forward(  # type: ignore[override]
        self: Any, q: Tensor, keys: Tensor, exact: Tensor, layout: Layout, places: Places, shortlist: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """`[batch, t, n]` rows, and the shortlist for later layers."""
        size, tokens, where = self.compression, keys.shape[1], (*places, segments_of(layout))
        q = stock.nvfp4_fake_quantize(q[:, :, : self.num_heads]).to(keys.dtype)
        if self.is_pool_source and tokens > self.pool_size:
            if isinstance(layout, Documents):
                members = layout.pools(size)[0].flatten(1)
            else:
                members = places.origins[:, :1] + torch.arange(tokens // size * size, device=q.device)
            means = stock.nvfp4_fake_quantize(take(exact, members).float().unflatten(1, (-1, size)).mean(2))
            shortlist = shortlist_blocks(self.pool_size // size, size, q, means.to(q.dtype), tokens, *where)
        forced = self.num_sink_tokens, self.num_local_tokens
        return select_shortlisted(self.topk + sum(forced), size, q, keys, shortlist, *forced, *where), shortlist


class SparseKolibriAttention(stock.Kolibri1_1Attention):
    """Only its sliding layers have a rotary part. The others may take an earlier one's keys and values."""

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Angles, attention_mask: Any,
        *, index_pool: Tensor | None = None, **named: Any,
    ) -> tuple[Tensor, None, Tensor | None]:  # fmt: skip
        """The output, no attention weights, and the shortlist."""
        hidden, layout, cache = hidden_states, check_call(self, attention_mask), cache_in(named)
        q = self.q_norm(heads_of(self, self.q_proj(hidden)))
        if self.is_sliding:
            out = self._slide(hidden, q, position_embeddings, layout, cache)
        else:
            k, v, exact, *places = self._keys(hidden, layout, cache, named["shared_kv_states"])
            chosen, index_pool = self.indexer(q, k[:, :, 0], exact, layout, Places(*places), index_pool)
            out = grouped_sparse_attention(q.to(v.dtype), k, v, chosen[:, :, None], scale=self.scaling)
        return self.o_proj(out.flatten(2)), None, index_pool

    def _new(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.k_norm(heads_of(self, self.k_proj(hidden))), heads_of(self, self.v_proj(hidden))

    def _keys(self: Any, hidden: Tensor, layout: Layout, cache: Any, shared: Any) -> tuple[Tensor, ...]:
        if self.is_kv_shared_layer:
            return shared_by(shared, self.kv_source_layer)
        check_index_rows(cache, self.layer_idx, self.head_dim)
        k, v = self._new(hidden)
        held, exact = hold(self, _rounded(k), _rounded(v), layout, cache), k[:, :, 0].detach().to(v.dtype)
        exact = exact if held.layer is None else add_index_rows(held.layer, exact, held.seen)
        own = held.k, held.v, layout.gathered(exact) if isinstance(layout, Documents) else exact, *held.places
        if self.store_full_length_kv:
            share(shared, self.layer_idx, own)
        return own

    def _slide(self: Any, hidden: Tensor, q: Tensor, angles: Angles, layout: Layout, cache: Any) -> Tensor:
        (k, v), places = self._new(hidden), places_of(hidden, layout, cache, self.layer_idx)
        q, k = (rotate(each, angles, interleaved=False).to(v.dtype) for each in (q, k))
        if cache is not None:
            k, v = slide_cache(cache, self.layer_idx, k, v)
        return sliding_attention(self, q, k, v, layout, places)


def _obstacle(config: Any) -> str:
    return f"its index_compression is above the selector's {MAX_POOL}" if config.index_compression > MAX_POOL else ""


def _miniature(config: Any) -> dict[str, Any]:
    """A sliding layer, one that makes a shortlist, and one that takes all from it."""
    return {
        "num_hidden_layers": 3, "layer_types": ["sliding_attention", SPARSE, SPARSE], "index_layers": [1],
        "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0, 1, 2], "mlp_only_intermediate_size": 16, "head_dim": 16,
        "num_key_value_heads": 1, "sliding_window": 5, "index_num_heads": 2, "index_pool_size": 8,
        "index_compression": 2, "index_num_sink_tokens": 1, "index_num_local_tokens": 2,
    }  # fmt: skip


FAMILY = Family(
    stock.Kolibri1_1Model, (SparseKolibriAttention, SparseKolibriIndexer), _miniature,
    obstacle=_obstacle, check_call=check_checkpoints, is_sparse=has_indexed_layers,
)  # fmt: skip
