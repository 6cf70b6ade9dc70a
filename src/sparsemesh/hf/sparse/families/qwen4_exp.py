"""Qwen4-Exp's decoder of text."""

from transformers.models.qwen4_exp import modeling_qwen4_exp as stock

from sparsemesh.hf.sparse.families.qwen import MeanIndexer, PackedNGrams, PooledAttention, qwen_family
from sparsemesh.hf.sparse.recurrent import PackedRecurrence


class SparseQwen4ExpIndexer(MeanIndexer, stock.Qwen4ExpTextQSAIndexer):
    """It chooses pools."""


class SparseQwen4ExpAttention(PooledAttention, stock.Qwen4ExpTextAttention):
    """It attends to those."""


class PackedQwen4ExpDeltaNet(PackedRecurrence, stock.Qwen4ExpTextGatedDeltaNet):
    """It keeps documents apart."""


class PackedQwen4ExpNGrams(PackedNGrams, stock.Qwen4ExpTextPLELayer):
    """So does this."""


FAMILY = qwen_family(
    stock.Qwen4ExpTextModel,
    SparseQwen4ExpAttention,
    SparseQwen4ExpIndexer,
    PackedQwen4ExpDeltaNet,
    PackedQwen4ExpNGrams,
)
