"""GLM-5-Next, which has linear attention between its sparse layers."""

from typing import Any

from transformers.models.glm5_next import modeling_glm5_next as stock

from sparsemesh.hf.sparse.attention import LatentAttention
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import PoolIndexer
from sparsemesh.hf.sparse.recurrent import PackedRecurrence
from sparsemesh.selection.api import MAX_POOL


class SparseGlm5NextIndexer(PoolIndexer, stock.Glm5NextTextIndexer):
    """It chooses pools."""


class SparseGlm5NextAttention(LatentAttention, stock.Glm5NextTextAttention):
    """It hands its selection to the next layer, and is given no angles."""

    hands_on = True


class PackedGlm5NextLinearAttention(PackedRecurrence, stock.Glm5NextTextLinearAttention):
    """Without its kernels, transformers' own runs on from one document into the next."""


def _obstacle(config: Any) -> str:
    return f"its index_kpool is above the selector's {MAX_POOL}" if config.index_kpool > MAX_POOL else ""


_LAYERS = SparseGlm5NextAttention, SparseGlm5NextIndexer, PackedGlm5NextLinearAttention
FAMILY = Family(stock.Glm5NextTextModel, _LAYERS, obstacle=_obstacle)
