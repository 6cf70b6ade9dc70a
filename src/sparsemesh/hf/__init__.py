"""`patch`, and models on a mesh. Importing this also offers `experts_implementation="sparsemesh"`."""

from importlib.util import find_spec

from sparsemesh.core.extras import require

require("hf")

from transformers.integrations.moe import ExpertsInterface  # noqa: E402

from sparsemesh.hf.experts.adapters import watch_adapters  # noqa: E402
from sparsemesh.hf.experts.bypass import watch_models  # noqa: E402
from sparsemesh.hf.experts.forward import NAME, experts_forward  # noqa: E402
from sparsemesh.hf.parallel.api import parallelize  # noqa: E402
from sparsemesh.hf.parallel.clipping import clip_grad_norm_  # noqa: E402
from sparsemesh.hf.parallel.context.batch import shard_batch  # noqa: E402
from sparsemesh.hf.parallel.context.proof import verify_context  # noqa: E402
from sparsemesh.hf.parallel.loading import load  # noqa: E402
from sparsemesh.hf.parallel.router_loss import pool_router_loss  # noqa: E402
from sparsemesh.hf.parallel.saving import save  # noqa: E402
from sparsemesh.hf.parallel.sharding import fully_shard  # noqa: E402
from sparsemesh.hf.patching import patch  # noqa: E402
from sparsemesh.hf.quantized.config import ExpertsQuantConfig  # noqa: E402
from sparsemesh.hf.quantized.loading import watch_loading  # noqa: E402
from sparsemesh.hf.quantized.saving import watch_saving  # noqa: E402
from sparsemesh.hf.resuming import watch_resuming  # noqa: E402
from sparsemesh.hf.sparse.teaching import indexer_loss  # noqa: E402

ExpertsInterface.register(NAME, experts_forward)
watch_models()
watch_adapters()
watch_loading()
watch_saving()
watch_resuming()


def __getattr__(name: str) -> object:
    """`ParallelismConfig` imports accelerate and `Trainer`, which take seconds and are optional."""
    if name == "ParallelismConfig":
        if not find_spec("accelerate"):
            raise ImportError(
                "ParallelismConfig needs accelerate, as Trainer does; run `pip install 'accelerate>=1.16'`"
            )
        from sparsemesh.hf.parallel.trainer.config import ParallelismConfig

        return ParallelismConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "ExpertsQuantConfig",
    "clip_grad_norm_",
    "fully_shard",
    "indexer_loss",
    "load",
    "parallelize",
    "patch",
    "pool_router_loss",
    "save",
    "shard_batch",
    "verify_context",
]
