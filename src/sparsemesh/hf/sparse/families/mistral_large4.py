"""Mistral Large 4's decoder of text, in which layers may share their latents as well as their selections."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.models.mistral_large4 import modeling_mistral_large4 as stock

from sparsemesh.hf.sparse.attention import LatentAttention, Latents, Queries
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer
from sparsemesh.hf.sparse.padding import Layout
from sparsemesh.hf.sparse.releases import SPARSE, cache_in
from sparsemesh.hf.sparse.rotary import Angles
from sparsemesh.hf.sparse.sharing import check_checkpoints, share, shared_by


class SparseMistralLarge4Indexer(TokenIndexer, stock.MistralLarge4TextIndexer):
    """Its queries come from the layer's input, and grow with their positions."""

    def queries(self, hidden: Tensor, given: Tensor) -> Tensor:
        """The positions are `given`."""
        q: Tensor = self.softmax_scaling(super().queries(hidden, self.q_input_norm(hidden)), given, False)
        return q


class SparseMistralLarge4Attention(LatentAttention, stock.MistralLarge4TextAttention):
    """Its queries grow with their positions, and some layers have no rotary part."""

    hands_on = True

    def queries(self, hidden: Tensor, named: Mapping[str, Any]) -> Queries:
        """They have no latent."""
        q, positions = self.q_proj(hidden).unflatten(2, (-1, self.qk_head_dim)), named["position_ids"]
        return Queries(self.softmax_scaling(q, positions, False), positions)

    def latents(
        self, hidden: Tensor, q: Tensor, angles: Angles | None, layout: Layout, named: Mapping[str, Any]
    ) -> Latents:
        """Its own, or an earlier layer's."""
        shared = named["shared_kv_states"]
        if not self.is_kv_shared_layer:
            own = super().latents(hidden, q, angles, layout, named)
            if self.store_full_length_kv:
                share(shared, self.layer_idx, (own.rows,))
            return own
        (rows,) = shared_by(shared, self._source())
        if self.indexer is None or cache_in(named) is None:
            return Latents(rows)
        # transformers counts, and so crops, a layer of the KV cache by its keys. One column does for that.
        return self.cached(q.new_zeros(*q.shape[:2], 1), layout, cache_in(named))._replace(rows=rows)

    def _source(self) -> int:
        """As in transformers, the last layer before this one that stores latents of its kind."""
        config: Any = self.config
        sources, ropes = config.kv_source_layers, config.no_rope_layers
        stores = [each for each in range(self.layer_idx) if each in sources[each + 1 :]]
        return [each for each in stores if bool(ropes[each]) == bool(self.use_rope)][-1]


def _miniature(config: Any) -> dict[str, Any]:
    """A layer with a rotary part and one without, and one that takes the latents of each."""
    return {
        "num_hidden_layers": 4, "layer_types": [SPARSE] * 4, "mlp_layer_types": ["dense"] * 4,
        "no_rope_layers": [1, 0, 1, 0], "kv_source_layers": [0, 1, 0, 1], "indexer_types": ["full"] * 3 + ["shared"],
    }  # fmt: skip


_LAYERS = SparseMistralLarge4Attention, SparseMistralLarge4Indexer
FAMILY = Family(stock.MistralLarge4TextModel, _LAYERS, _miniature, check_call=check_checkpoints)
