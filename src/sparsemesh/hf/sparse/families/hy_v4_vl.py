"""HY-V4-VL's decoder of text."""

from transformers.models.hy_v4_vl import modeling_hy_v4_vl as stock

from sparsemesh.hf.sparse.families.hy import GatedAttention
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer


class SparseHYV4VLIndexer(TokenIndexer, stock.HYV4VLIndexer):
    """Its rotary part comes last."""

    rotates_last = True


class SparseHYV4VLAttention(GatedAttention, stock.HYV4VLAttention):
    """The three axes of its positions are already in the angles."""


FAMILY = Family(stock.HYV4VLTextModel, (SparseHYV4VLAttention, SparseHYV4VLIndexer))
