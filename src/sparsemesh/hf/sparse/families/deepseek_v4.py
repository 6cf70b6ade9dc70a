"""DeepSeek-V4. A query sees a sliding window, a sink, and compressed rows: the best, or all of a coarser kind.

All heads share one row, which is both key and value. The KV cache is laid out as transformers lays it out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.masking_utils import create_compression_mask
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from sparsemesh.hf.sparse.attention import check_call, in_chunks, whole_lse, with_sinks
from sparsemesh.hf.sparse.compression import compress_documents
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.grouped_linear import project_groups
from sparsemesh.hf.sparse.indexer import Indexer, select, take
from sparsemesh.hf.sparse.lesson import Attended, Index, learning, lesson_in
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.releases import SPARSE, cache_in
from sparsemesh.hf.sparse.rotary import Angles
from sparsemesh.hf.sparse.windows import Places, places_of, slide_cache
from sparsemesh.selection.api import MAX_POOL
from sparsemesh.sparse.api import sparse_attention

LONGEST_KEPT = 2048
"""A list of all the compressed rows grows with the length. Past this many, backward makes it again."""
_SELECTING = "compressed_sparse_attention"
_rotate = partial(stock.apply_rotary_pos_emb, unsqueeze_dim=2)


def _compressed(module: Any, hidden: Tensor, masks: dict[str, Any], cache: Any, stream: str) -> Tensor:
    """`[batch, rows, dim]`: a compressor's or an indexer's, with those of the KV cache."""
    kv, gate, bias, layout = module.kv_proj(hidden), module.gate_proj(hidden), module.position_bias, masks[SPARSE]
    overlaps = kv.shape[2] > module.head_dim
    if isinstance(layout, Documents):
        rows, positions = compress_documents(kv, gate, bias, layout, overlaps)
    else:
        tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=stream)
        rows, positions, tail, groups = stock.compress_kv(kv, gate, bias, masks["compression"], tail, int(overlaps))
    rows = _rotate(module.kv_norm(rows)[:, :, None], *module.rotary_emb(rows, positions, "compress"))[:, :, 0]
    if cache is not None:
        new = module.layer_idx, masks["compression"], hidden.shape[1]
        rows = cache.update_compressed_states(rows, *new, group_size=len(bias), name=stream, tail=tail, groups=groups)
    return rows


class SparseDeepseekV4Indexer(Indexer, stock.DeepseekV4Indexer):
    """It compresses keys of its own, in step with the layer's rows."""

    def forward(
        self: Any, hidden: Tensor, q_latent: Tensor, positions: Tensor, masks: dict[str, Any], cache: Any, seen: int,
        learns: bool = False,
    ) -> Any:  # fmt: skip
        """`[batch, t, index_topk]` compressed rows. If it `learns`, also the `Index`."""
        hidden, scorer, rate, scale = hidden.detach(), self.scorer, self.compress_rate, self.scorer.softmax_scale
        with learning(learns):
            keys = _compressed(self, hidden, masks, cache, "indexer")
            q = self.q_b_proj(q_latent.detach()).unflatten(2, (-1, self.head_dim))
            q = _rotate(q, *self.rotary_emb(hidden, positions, "compress"))
            weights = scorer.weights_proj(hidden).float() * scorer.weights_scaling
        scored = q.detach(), keys.detach(), weights.detach()
        tokens = select(*scored, self.index_topk, masks[SPARSE], seen, rate, False, scale)
        chosen = tokens[:, :, ::rate].div(rate, rounding_mode="floor")
        return (chosen, Index(q, weights, keys, scale, chosen)) if learns else chosen


class SparseDeepseekV4Compressor(stock.DeepseekV4Compressor):
    """It makes no mask."""

    def forward(self, hidden: Tensor, masks: dict[str, Any], cache: Any) -> Tensor:
        """All the compressed rows."""
        return _compressed(self, hidden, masks, cache, "compressor")


class SparseDeepseekV4Attention(stock.DeepseekV4Attention):
    """The window's rows and the compressed ones lie in one tensor, so that one list names both."""

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: dict[str, Angles], position_ids: Tensor,
        attention_mask: Any, **named: Any,
    ) -> tuple[Tensor, None]:  # fmt: skip
        """The output, and no attention weights."""
        hidden, masks, cache, compressor = hidden_states, attention_mask, cache_in(named), self.compressor
        layout, angles = check_call(self, masks["sliding_attention"]), position_embeddings[self.rope_layer_type]
        places = places_of(hidden, layout, cache, self.layer_idx)
        seen = 0 if cache is None else cache.get_seq_length(self.layer_idx)
        q_latent = self.q_a_norm(self.q_a_proj(hidden))
        q = self.q_b_proj(q_latent).unflatten(2, (-1, self.head_dim))
        kv = _rotate(self.kv_norm(self.kv_proj(hidden))[:, :, None], *angles)[:, :, 0]
        if isinstance(layout, Documents):
            kv = layout.gathered(kv)
        elif cache is not None:
            kv = slide_cache(cache, self.layer_idx, kv[:, :, None], kv[:, :, None])[0][:, :, 0]
            layout.record(cache)
        rows, chosen = kv[:, :0] if compressor is None else compressor(hidden, masks, cache), []
        indexer, teach = getattr(compressor, "indexer", None), None
        if indexer is not None and (lesson := lesson_in(named, layout, q.shape[2] == self.num_heads)):
            best, index = indexer(hidden, q_latent, position_ids, masks, cache, seen, True)
            teach, chosen = partial(lesson.teach, index), [best, *lesson.by_query(index)]
        elif indexer is not None:
            best = indexer(hidden, q_latent, position_ids, masks, cache, seen)
            if cache is not None and hidden.shape[1] == 1:  # A decode step copies only what it reads.
                rows, slots = take(rows, best[:, 0].clamp(min=0).long()), torch.arange(best.shape[2], device=q.device)
                best = torch.where(best < 0, best, slots.int())
            chosen = [best]
        attend = partial(self._attend, torch.cat((kv, rows), 1).to(q.dtype), kv.shape[1], layout, teach)
        if not chosen and rows.shape[1] > LONGEST_KEPT and torch.is_grad_enabled():
            attend = partial(checkpoint, attend, use_reentrant=False)
        out = in_chunks(attend, q, *angles, *places, *chosen)
        out = project_groups(self.o_a_proj, out.flatten(2).unflatten(2, (self.config.o_groups, -1)))
        return self.o_b_proj(out.flatten(2)), None

    def _attend(
        self: Any, kv: Tensor, first_compressed: int, layout: Layout, teach: Callable[..., Tensor] | None,
        q: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, origins: Tensor, chosen: Tensor | None = None,
        *student: Tensor,
    ) -> Tensor:  # fmt: skip
        indices = Places(rows, origins).window(self.sliding_window)
        if self.compressor is not None:
            if chosen is None:
                rate = self.compressor.compress_rate
                slots = torch.arange(kv.shape[1] - first_compressed, dtype=torch.int32, device=q.device)
                chosen = slots + (origins // rate)[:, :, None] if isinstance(layout, Documents) else slots
                chosen = torch.where(slots < ((rows - origins + 1) // rate)[:, :, None], chosen, -1)
            indices = torch.cat((indices, torch.where(chosen < 0, chosen, chosen + first_compressed)), 2)
        q = _rotate(self.q_b_norm(q), cos, sin)
        out, lse = sparse_attention(q, kv, indices, value_dim=self.head_dim, scale=self.scaling, return_lse=True)
        if teach is not None:
            out = teach(Attended(q, kv[:, first_compressed:], whole_lse(lse, self.sinks), self.scaling), out, *student)
        # The values carry their keys' rotation, so the output is turned back by the query's.
        turned: Tensor = _rotate(with_sinks(out, lse, self.sinks), cos, -sin)
        return turned


def _counts(config: Any, new: Tensor, mask: Tensor | None, cache: Any) -> dict[str, Any]:
    """The real tokens before each, by which transformers compresses and numbers them."""
    if set(config.layer_types) == {"sliding_attention"}:
        return {}
    return {"compression": create_compression_mask(config, new[:, :, None] if new.dim() == 2 else new, mask, cache)}


def _obstacle(config: Any) -> str:
    is_too_coarse = _SELECTING in config.layer_types and config.compress_rates[_SELECTING] > MAX_POOL
    return f"its compress_rates are above the selector's {MAX_POOL}" if is_too_coarse else ""


def _miniature(config: Any) -> dict[str, Any]:
    """Every layer has experts. With all of them chosen, rounding cannot change which."""
    return {
        "mlp_layer_types": ["moe"] * config.num_hidden_layers, "n_routed_experts": 2, "num_experts_per_tok": 2,
        "moe_intermediate_size": 16, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8, "sliding_window": 5,
        "compress_rates": {kind: 2 if kind == _SELECTING else 3 for kind in config.compress_rates},
        "_experts_implementation": "eager",
    }  # fmt: skip


_LAYERS = SparseDeepseekV4Attention, SparseDeepseekV4Compressor, SparseDeepseekV4Indexer
FAMILY = Family(stock.DeepseekV4Model, _LAYERS, _miniature, _counts, keeps_every_token=False, obstacle=_obstacle)
