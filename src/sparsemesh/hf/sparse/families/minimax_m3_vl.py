"""MiniMax-M3's decoder of text. Each KV head attends to blocks of its own, and some layers to all tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as stock

from sparsemesh.hf.sparse.attention import check_call, in_chunks
from sparsemesh.hf.sparse.block_maxima import select_block_maxima
from sparsemesh.hf.sparse.cache import add_index_rows
from sparsemesh.hf.sparse.dense import dense_attention
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.grouped_attention import has_indexed_layers, heads_of, hold
from sparsemesh.hf.sparse.indexer import Indexer
from sparsemesh.hf.sparse.lesson import Attended, Index, Lesson, learning, lesson_in
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.releases import SPARSE, cache_in
from sparsemesh.hf.sparse.rotary import Angles
from sparsemesh.hf.sparse.stretches import segments_of
from sparsemesh.hf.sparse.windows import Places
from sparsemesh.sparse.grouped.api import grouped_sparse_attention


def _queries_and_keys(module: Any, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    """Of a layer or of its indexer, in the dtype of the projections."""
    q, k = heads_of(module, module.q_proj(hidden)), heads_of(module, module.k_proj(hidden))
    cos, sin = (each[..., : module.head_dim] for each in angles)
    turned = stock.apply_rotary_pos_emb(module.q_norm(q), module.k_norm(k), cos, sin, unsqueeze_dim=2)
    return turned[0].to(q.dtype), turned[1].to(q.dtype)


class SparseMiniMaxM3Indexer(Indexer, stock.MiniMaxM3VLIndexer):
    """As in stock, the blocks of a padded row count from its first column, and not from its first real token."""

    def forward(
        self: Any, hidden: Tensor, angles: Angles, layout: Layout, places: Places, layer: Any, seen: int | Tensor,
        learns: bool = False,
    ) -> Any:  # fmt: skip
        """`[batch, t, kv_heads, index_topk_blocks]`. If it `learns`, also the queries and keys of the new tokens."""
        with learning(learns):
            q, new = _queries_and_keys(self, hidden.detach(), angles)
            new = layout.gathered(new[:, :, 0]) if isinstance(layout, Documents) else new[:, :, 0]
        with torch.no_grad():
            keys = new.detach() if layer is None else add_index_rows(layer, new, seen)
        sizes = self.topk_blocks, self.block_size, self.local_blocks
        chosen = select_block_maxima(*sizes, q.detach(), keys, *places, segments_of(layout))
        return (chosen, q, new) if learns else chosen


class SparseMiniMaxM3Attention(stock.MiniMaxM3VLAttention):
    """With no indexer it is dense."""

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Angles, attention_mask: Any, **named: Any
    ) -> tuple[Tensor, None]:
        """The output, and no attention weights."""
        hidden, layout, cache = hidden_states, check_call(self, attention_mask), cache_in(named)
        q, k, v = *_queries_and_keys(self, hidden, position_embeddings), heads_of(self, self.v_proj(hidden))
        if self.indexer is None:
            return self.o_proj(dense_attention(self, q, k, v, layout, cache)), None
        k, v, (rows, starts), *cached = hold(self, k, v, layout, cache)
        to_choose, size = (hidden, position_embeddings, layout, Places(rows, starts), *cached), self.indexer.block_size
        if lesson := lesson_in(named, layout, q.shape[2] == self.config.num_attention_heads):
            chosen, index_q, keys = self.indexer(*to_choose, True)
        else:
            chosen = self.indexer(*to_choose)
        origin = starts if isinstance(layout, Documents) else None
        out, lse = grouped_sparse_attention(
            q, k, v, chosen, scale=self.scaling, block=size, origin=origin, start=starts, end=rows + 1, return_lse=True
        )
        if lesson:
            firsts = chosen * size if origin is None else chosen * size + origin[..., None, None]
            teach = partial(_teach, lesson, keys, k.detach(), self.scaling, size)
            out = in_chunks(teach, index_q, q.detach(), lse, out, firsts, rows, starts, lesson.counted)
        return self.o_proj(out.flatten(2)), None


def _teach(
    lesson: Lesson, keys: Tensor, k: Tensor, scale: float, size: int,
    index_q: Tensor, q: Tensor, lse: Tensor, out: Tensor, firsts: Tensor, rows: Tensor, starts: Tensor, counted: Tensor,
) -> Tensor:  # fmt: skip
    """Each head of the indexer follows its own KV head's attention, over the blocks that begin at its `firsts`.

    The loss scores with a relu, which these heads have not. So each counts as two: x is relu(x) - relu(-x).
    """
    kv_heads, signs = k.shape[2], torch.arange(1.0, -2.0, -2.0, device=q.device)
    weights, offsets = signs.expand(*q.shape[:2], 2), torch.arange(size, dtype=torch.int32, device=q.device)
    for head, (own_q, own_lse) in enumerate(zip(q.chunk(kv_heads, 2), lse.chunk(kv_heads, 2), strict=True)):
        listed = (firsts[:, :, head, :, None].int() + offsets).flatten(2)
        listed.masked_fill_((listed < starts[..., None]) | (listed > rows[..., None]), -1)
        both = torch.stack((index_q[:, :, head], -index_q[:, :, head]), 2)
        index = Index(both, weights, keys, keys.shape[2] ** -0.5, listed)
        attended = Attended(own_q, k[:, :, head], own_lse, scale)
        out = lesson.teach(index, attended, out, both, weights, listed, counted, share=1 / kv_heads)
    return out


def _miniature(config: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": 2, "layer_types": ["full_attention", SPARSE], "mlp_layer_types": ["dense"] * 2,
        "num_attention_heads": 4, "dense_intermediate_size": 16, "index_n_heads": 2, "index_block_size": 2,
        "index_topk_blocks": 2 + config.index_local_blocks,
    }  # fmt: skip


_LAYERS = SparseMiniMaxM3Attention, SparseMiniMaxM3Indexer
FAMILY = Family(stock.MiniMaxM3VLTextModel, _LAYERS, _miniature, is_sparse=has_indexed_layers)
