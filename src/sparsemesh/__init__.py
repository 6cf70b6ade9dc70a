"""PyTorch GPU kernels for sparse, long-context language models."""

from typing import TYPE_CHECKING, Any

from sparsemesh.moe.activation import Activation
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig, HopperConfig, MoEConfig, Tile
from sparsemesh.moe.layer import MoE
from sparsemesh.moe.lora import LoRA
from sparsemesh.moe.parallel.api import ExpertParallel
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.ring.api import ring_attention, ring_attention_by_head, ring_decode
from sparsemesh.ring.plan import SequencePlan
from sparsemesh.selection.api import select_pools, select_topk
from sparsemesh.sparse.api import index_scores, pool_keys, quantize_index, select_keys, sparse_attention
from sparsemesh.sparse.grouped.api import grouped_sparse_attention
from sparsemesh.sparse.loss.api import indexer_loss

if TYPE_CHECKING:
    from sparsemesh.sim import simulate

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "BackwardConfig",
    "ExpertParallel",
    "ForwardConfig",
    "HopperConfig",
    "LoRA",
    "MoE",
    "MoEConfig",
    "QuantizedWeight",
    "SequencePlan",
    "Tile",
    "fused_moe",
    "grouped_sparse_attention",
    "index_scores",
    "indexer_loss",
    "pool_keys",
    "quantize",
    "quantize_index",
    "ring_attention",
    "ring_attention_by_head",
    "ring_decode",
    "select_keys",
    "select_pools",
    "select_topk",
    "simulate",
    "sparse_attention",
]


def __getattr__(name: str) -> Any:
    """The simulator is loaded when it is first asked for, so that training never imports what it stands on."""
    if name not in ("sim", "simulate"):
        raise AttributeError(f"module 'sparsemesh' has no attribute {name!r}")
    import sparsemesh.sim as sim

    return sim if name == "sim" else sim.simulate
