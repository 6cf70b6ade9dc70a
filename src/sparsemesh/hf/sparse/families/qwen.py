"""What the three Qwen4 families share: attention to pools of tokens, between gated delta nets."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.sparse.attention import check_call
from sparsemesh.hf.sparse.cache import add_index_rows, check_index_rows
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.grouped_attention import Held, has_indexed_layers, heads_of, hold
from sparsemesh.hf.sparse.indexer import Indexer, in_cache_rows, put_new_pools, select, take
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.recurrent import by_document
from sparsemesh.hf.sparse.releases import SPARSE, cache_in
from sparsemesh.hf.sparse.rotary import Angles, rotate
from sparsemesh.selection.api import MAX_POOL
from sparsemesh.sparse.grouped.api import grouped_sparse_attention


def _rotated(x: Tensor, angles: Angles) -> Tensor:
    width = angles[0].shape[2]
    return torch.cat((rotate(x[..., :width], angles, interleaved=False), x[..., width:]), 3)


class MeanIndexer(Indexer):
    """A pool's key is the mean of its tokens', turned by the first one's angles.

    A token's row in the KV cache has its key, its angles, and room for a pooled key: row p has pool p's.
    """

    @torch.no_grad()
    def forward(self: Any, hidden: Tensor, angles: Angles, layout: Layout, layer: Any, seen: int | Tensor) -> Tensor:
        """`[batch, t, n]` rows of the KV cache's `layer`, which held `seen` tokens before these."""
        dim, pool, tokens = self.index_head_dim, self.compress_ratio, hidden.shape[1]
        q, new = self.index_qk_proj(hidden).unflatten(2, (-1, dim)).split((self.index_n_heads, 1), 2)
        q = _rotated(self.q_layernorm(q), angles).to(new.dtype)
        halves = (each[..., : each.shape[2] // 2].expand(len(hidden), -1, -1).to(q.dtype) for each in angles)
        rows = torch.cat((new[:, :, 0], *halves), 2)
        if isinstance(layout, Documents):
            keys = self._pooled(layout.gathered(rows), layout.pools(pool)[0])
        else:
            width, rows = rows.shape[2], nn.functional.pad(rows, (0, dim))
            if layer is not None:
                rows = add_index_rows(layer, rows, seen)
            keys = rows[:, : rows.shape[1] // pool, width:]
            put_new_pools(keys, partial(self._pooled, rows[..., :width]), pool, tokens, layout, seen)
        weights = q.new_ones(q.shape[:3])
        return in_cache_rows(
            select(q, keys, weights, self.token_budget // pool, layout, seen, pool, True, dim**-0.5), layout
        )

    def _pooled(self: Any, rows: Tensor, members: Tensor) -> Tensor:
        dim, pools = self.index_head_dim, take(rows, members.flatten(1)).unflatten(1, members.shape[1:])
        cos, sin = (each.repeat(1, 1, 2) for each in pools[:, :, 0, dim:].chunk(2, 2))
        means = self.k_layernorm(pools[..., :dim].float().mean(2).to(rows.dtype))
        return _rotated(means[:, :, None], (cos, sin))[:, :, 0]


class PooledAttention(nn.Module):
    """`q_proj` also gives a gate for the output."""

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Angles, attention_mask: Any = None, **named: Any
    ) -> tuple[Tensor, None]:
        """The output, and no attention weights."""
        hidden, angles, layout, cache = (
            hidden_states,
            position_embeddings,
            check_call(self, attention_mask),
            cache_in(named),
        )
        check_index_rows(cache, self.layer_idx, 2 * self.indexer.index_head_dim + angles[0].shape[2])
        q, gate = self.q_proj(hidden).unflatten(2, (-1, 2, self.head_dim)).unbind(3)
        k = _rotated(self.k_norm(heads_of(self, self.k_proj(hidden))), angles)
        held: Held = hold(self, k, heads_of(self, self.v_proj(hidden)), layout, cache)
        chosen = self.indexer(hidden, angles, layout, held.layer, held.seen)
        q = _rotated(self.q_norm(q), angles).to(gate.dtype)
        out = grouped_sparse_attention(q, held.k, held.v, chosen[:, :, None], scale=self.scaling)
        return self.o_proj((out * gate.sigmoid()).flatten(2)), None


class PackedNGrams(nn.Module):
    """The layer that embeds n-grams and convolves them, both within each document."""

    def forward(self, hidden_states: Tensor, input_ids: Tensor, *arguments: Any, **named: Any) -> Any:
        """The output."""
        stock = super().forward
        if not isinstance(documents := named.get("conv_mask"), Documents):
            return stock(hidden_states, input_ids, *arguments, **named)
        return by_document(
            lambda own, ids: stock(own, ids[..., 0], None), hidden_states, documents, input_ids[..., None]
        )


def _obstacle(config: Any) -> str:
    is_too_coarse = config.indexer_compress_ratio > MAX_POOL
    return f"its indexer_compress_ratio is above the selector's {MAX_POOL}" if is_too_coarse else ""


def _miniature(config: Any) -> dict[str, Any]:
    """With all experts chosen, rounding cannot change which."""
    return {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", SPARSE], "num_key_value_heads": 1, "hc_lowrank": 4,
        "indexer_n_heads": 32, "indexer_budget": 2 * config.indexer_compress_ratio, "ple_layer_ids": [],
        "index_topk": 2 * config.indexer_compress_ratio, "number_of_conv_states": 1,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8,
        "_experts_implementation": "eager",
    }  # fmt: skip


def qwen_family(decoder: type[nn.Module], *layers: type[nn.Module]) -> Family:
    """From one family's classes."""
    return Family(decoder, layers, _miniature, obstacle=_obstacle, is_sparse=has_indexed_layers)
