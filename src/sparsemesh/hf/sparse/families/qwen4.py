"""Qwen4's decoder of text, which has no experts."""

from transformers.models.qwen4 import modeling_qwen4 as stock

from sparsemesh.hf.sparse.families.qwen import MeanIndexer, PooledAttention, qwen_family
from sparsemesh.hf.sparse.recurrent import PackedRecurrence


class SparseQwen4Indexer(MeanIndexer, stock.Qwen4TextQSAIndexer):
    """It chooses pools."""


class SparseQwen4Attention(PooledAttention, stock.Qwen4TextAttention):
    """It attends to those."""


class PackedQwen4DeltaNet(PackedRecurrence, stock.Qwen4TextGatedDeltaNet):
    """It keeps documents apart."""


FAMILY = qwen_family(stock.Qwen4TextModel, SparseQwen4Attention, SparseQwen4Indexer, PackedQwen4DeltaNet)
