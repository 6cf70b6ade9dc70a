"""Qwen4-MoE's decoder of text."""

from transformers.models.qwen4_moe import modeling_qwen4_moe as stock

from sparsemesh.hf.sparse.families.qwen import MeanIndexer, PackedNGrams, PooledAttention, qwen_family
from sparsemesh.hf.sparse.recurrent import PackedRecurrence


class SparseQwen4MoeIndexer(MeanIndexer, stock.Qwen4MoeTextQSAIndexer):
    """It chooses pools."""


class SparseQwen4MoeAttention(PooledAttention, stock.Qwen4MoeTextAttention):
    """It attends to those."""


class PackedQwen4MoeDeltaNet(PackedRecurrence, stock.Qwen4MoeTextGatedDeltaNet):
    """It keeps documents apart."""


class PackedQwen4MoeNGrams(PackedNGrams, stock.Qwen4MoeTextPLELayer):
    """So does this."""


FAMILY = qwen_family(
    stock.Qwen4MoeTextModel,
    SparseQwen4MoeAttention,
    SparseQwen4MoeIndexer,
    PackedQwen4MoeDeltaNet,
    PackedQwen4MoeNGrams,
)
