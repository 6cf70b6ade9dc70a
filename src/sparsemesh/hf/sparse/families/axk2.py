"""A.X K2."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.models.axk2 import modeling_axk2 as stock

from sparsemesh.hf.sparse.attention import LatentAttention, Queries
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer


class SparseAXK2Indexer(TokenIndexer, stock.AXK2Indexer):
    """Its rotary pairs are half a row apart, unlike those of its attention."""

    interleaved = False


class SparseAXK2Attention(LatentAttention, stock.AXK2Attention):
    """One projection gives each head's query and its output's gate."""

    def queries(self, hidden: Tensor, named: Mapping[str, Any]) -> Queries:
        """From the queries' latent, both after its norm and before."""
        raw = self.q_a_proj(hidden)
        normalized, widths = self.q_a_layernorm(raw), (self.qk_head_dim, self.v_head_dim)
        q, gate = self.q_gate_proj(torch.cat((normalized, raw), 2)).unflatten(2, (-1, sum(widths))).split(widths, 3)
        return Queries(q, normalized, gate)


FAMILY = Family(stock.AXK2Model, (SparseAXK2Attention, SparseAXK2Indexer))
