"""What the three Qwen4 families share: attention to pools of tokens, between gated delta nets."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsemesh.hf.sparse.attention import check_call, in_chunks
from sparsemesh.hf.sparse.cache import add_index_rows, check_index_rows
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.grouped_attention import Held, has_indexed_layers, heads_of, hold
from sparsemesh.hf.sparse.indexer import Indexer, by_token, in_cache_rows, put_new_pools, select, take
from sparsemesh.hf.sparse.lesson import Attended, Index, Lesson, learning, lesson_in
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

    def forward(
        self: Any, hidden: Tensor, angles: Angles, layout: Layout, layer: Any, seen: int | Tensor, learns: bool = False
    ) -> Any:
        """`[batch, t, n]` rows of the KV cache's `layer`, which held `seen` tokens before these.

        If it `learns`, also the `Index` of the new tokens.
        """
        dim, pool = self.index_head_dim, self.compress_ratio
        with learning(learns):
            q, new = self.index_qk_proj(hidden.detach()).unflatten(2, (-1, dim)).split((self.index_n_heads, 1), 2)
            q = _rotated(self.q_layernorm(q), angles).to(new.dtype)
            halves = (each[..., : each.shape[2] // 2].expand(len(hidden), -1, -1).to(q.dtype) for each in angles)
            rows, weights = torch.cat((new[:, :, 0], *halves), 2), q.new_ones(q.shape[:3])
            if isinstance(layout, Documents):
                rows = layout.gathered(rows)
        keys = self._keys(rows, layout, layer, seen)
        chosen = select(q.detach(), keys, weights, self.token_budget // pool, layout, seen, pool, True, dim**-0.5)
        chosen = in_cache_rows(chosen, layout)
        if not learns:
            return chosen
        keys, listed = by_token(partial(self._pooled, rows), pool, rows.shape[1], layout, chosen)
        return chosen, Index(q, weights, keys, dim**-0.5, listed)

    @torch.no_grad()
    def _keys(self: Any, new: Tensor, layout: Layout, layer: Any, seen: int | Tensor) -> Any:
        pool, (_, tokens, width) = self.compress_ratio, new.shape
        if isinstance(layout, Documents):
            return self._pooled(new, layout.pools(pool)[0])
        rows = nn.functional.pad(new, (0, self.index_head_dim))
        if layer is not None:
            rows = add_index_rows(layer, rows, seen)
        keys = rows[:, : rows.shape[1] // pool, width:]
        put_new_pools(keys, partial(self._pooled, rows[..., :width]), pool, tokens, layout, seen)
        return keys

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
        to_choose = hidden, angles, layout, held.layer, held.seen
        if lesson := lesson_in(named, layout, q.shape[2] == self.config.num_attention_heads):
            chosen, index = self.indexer(*to_choose, True)
        else:
            chosen = self.indexer(*to_choose)
        q = _rotated(self.q_norm(q), angles).to(gate.dtype)
        out, lse = grouped_sparse_attention(q, held.k, held.v, chosen[:, :, None], scale=self.scaling, return_lse=True)
        if lesson:
            teach = partial(_teach, lesson, index, held.k.detach().contiguous(), self.scaling)
            out = in_chunks(teach, q.detach(), lse, out, *lesson.by_query(index))
        return self.o_proj((out * gate.sigmoid()).flatten(2)), None


def _teach(lesson: Lesson, index: Index, k: Tensor, scale: float, q: Tensor, lse: Tensor, *rest: Tensor) -> Any:
    """The loss takes one key for all heads. So the KV heads lie side by side, and a query is zero beside its own."""
    kv_heads = k.shape[2]
    is_own = torch.eye(kv_heads, dtype=q.dtype, device=q.device).repeat_interleave(q.shape[2] // kv_heads, 0)
    wide = (q[:, :, :, None] * is_own[..., None]).flatten(3)
    return lesson.teach(index, Attended(wide, k.flatten(2), lse, scale), *rest)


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
