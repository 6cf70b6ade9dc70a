"""GLM-5."""

from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from sparsemesh.hf.sparse.attention import LatentAttention
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer


class SparseGlmMoeDsaIndexer(TokenIndexer, stock.GlmMoeDsaIndexer):
    """Its rotary pairs are neighbours."""


class SparseGlmMoeDsaAttention(LatentAttention, stock.GlmMoeDsaAttention):
    """It hands its selection to the next layer."""

    hands_on = True


FAMILY = Family(stock.GlmMoeDsaModel, (SparseGlmMoeDsaAttention, SparseGlmMoeDsaIndexer))
