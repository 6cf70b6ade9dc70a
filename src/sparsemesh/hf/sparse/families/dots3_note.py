"""dots3-note's decoder of text, which has sliding windows between its sparse layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.models.dots3_note import modeling_dots3_note as stock

from sparsemesh.hf.sparse.attention import LatentAttention, Queries, check_call
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.grouped_attention import has_indexed_layers
from sparsemesh.hf.sparse.indexer import TokenIndexer
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.releases import SPARSE, cache_in
from sparsemesh.hf.sparse.rotary import Angles
from sparsemesh.hf.sparse.windows import places_of, slide_cache, sliding_attention


class SparseDots3NoteIndexer(TokenIndexer, stock.Dots3NoteTextIndexer):
    """Its rotary pairs are neighbours."""


class SparseDots3NoteAttention(LatentAttention, stock.Dots3NoteTextAttention):
    """It scales both latents, and has a gate for each head."""

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles | None = None, attention_mask: Any = None, **named: Any
    ) -> tuple[Tensor | None, ...]:
        """The output, and no attention weights."""
        if self.indexer is not None:
            return super().forward(hidden_states, position_embeddings, attention_mask, **named)
        return self._slide(hidden_states, position_embeddings, check_call(self, attention_mask), named), None

    def queries(self: Any, hidden: Tensor, named: Mapping[str, Any]) -> Queries:
        """With the gate."""
        q_latent = self.q_a_layernorm(self.q_a_proj(hidden)) * self.q_lora_scale
        q = self.q_b_proj(q_latent).unflatten(2, (-1, self.qk_head_dim))
        return Queries(q, q_latent, self.g_proj(hidden)[..., None])

    def normalized(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """The rotary part has a norm too."""
        return self.kv_a_layernorm(latent) * self.kv_lora_scale, self.k_rope_only_layernorm(rope)

    def _slide(self: Any, hidden: Tensor, angles: Angles | None, layout: Layout, named: Mapping[str, Any]) -> Tensor:
        """These layers' latents are twice as wide as the sparse kernels take, so they are expanded, as in stock."""
        cache, (q, _, gate) = cache_in(named), self.queries(hidden, named)
        places = places_of(hidden, layout, cache, self.layer_idx)
        latent, rope = (each[:, :, None] for each in self.new_latents(hidden, angles))
        if cache is not None:
            latent, rope = slide_cache(cache, self.layer_idx, latent, rope)
        keys, values = (each.transpose(1, 2) for each in self.expand_kv(latent.transpose(1, 2), rope.transpose(1, 2)))
        q = torch.cat(self.split_queries(q, angles), 3)
        out = sliding_attention(self, q, keys, values, layout, places)
        projected: Tensor = self.output(out, gate)
        return projected


def _obstacle(config: Any) -> str:
    kinds = set(config.layer_types)
    return "" if kinds - {"sliding_attention"} == {SPARSE} else f"its layer_types are {' and '.join(sorted(kinds))}"


def _miniature(config: Any) -> dict[str, Any]:
    """The sliding layers get the sizes of the others."""
    part = {"partial_rotary_factor": config.rope_parameters[SPARSE].get("partial_rotary_factor", 1.0)}
    ropes = {kind: each | part for kind, each in config.rope_parameters.items()}
    return {"per_layer_config": None, "sliding_window": 5, "rope_parameters": ropes}


_LAYERS = SparseDots3NoteAttention, SparseDots3NoteIndexer
FAMILY = Family(stock.Dots3NoteTextModel, _LAYERS, _miniature, obstacle=_obstacle, is_sparse=has_indexed_layers)
