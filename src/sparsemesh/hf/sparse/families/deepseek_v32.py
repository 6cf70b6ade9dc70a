"""DeepSeek-V3.2."""

from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

from sparsemesh.hf.sparse.attention import LatentAttention
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer


class SparseDeepseekV32Indexer(TokenIndexer, stock.DeepseekV32Indexer):
    """Its rotary pairs are half a row apart, unlike those of its attention."""

    interleaved = False


class SparseDeepseekV32Attention(LatentAttention, stock.DeepseekV32Attention):
    """Every layer selects for itself."""


FAMILY = Family(stock.DeepseekV32Model, (SparseDeepseekV32Attention, SparseDeepseekV32Indexer))
