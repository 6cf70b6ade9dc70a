"""HY-V4."""

from transformers.models.hy_v4 import modeling_hy_v4 as stock

from sparsemesh.hf.sparse.families.hy import GatedAttention
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer

_INTERLEAVED = hasattr(stock, "apply_rotary_pos_emb_interleave")
"""Older releases take the rotary pairs to be half a row apart."""


class SparseHYV4Indexer(TokenIndexer, stock.HYV4Indexer):
    """Its rotary part comes last."""

    interleaved, rotates_last = _INTERLEAVED, True


class SparseHYV4Attention(GatedAttention, stock.HYV4Attention):
    """Its rotary pairs lie as those of its indexer do."""

    interleaved = _INTERLEAVED


FAMILY = Family(stock.HYV4Model, (SparseHYV4Attention, SparseHYV4Indexer))
