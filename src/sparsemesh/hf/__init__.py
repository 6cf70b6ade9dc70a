"""`patch` for models with sparse attention. Importing this also offers `experts_implementation="sparsemesh"`."""

from sparsemesh.extras import require

require("hf")

from transformers.integrations.moe import ExpertsInterface  # noqa: E402

from sparsemesh.hf.bypass import NAME, watch_models  # noqa: E402
from sparsemesh.hf.clipping import clip_grad_norm_  # noqa: E402
from sparsemesh.hf.context_batch import shard_batch  # noqa: E402
from sparsemesh.hf.context_proof import verify_context  # noqa: E402
from sparsemesh.hf.experts import experts_forward  # noqa: E402
from sparsemesh.hf.loading import load  # noqa: E402
from sparsemesh.hf.parallel import parallelize  # noqa: E402
from sparsemesh.hf.patching import patch  # noqa: E402
from sparsemesh.hf.router_loss import pool_router_loss  # noqa: E402
from sparsemesh.hf.saving import save  # noqa: E402
from sparsemesh.hf.sharding import fully_shard  # noqa: E402

ExpertsInterface.register(NAME, experts_forward)
watch_models()

__all__ = [
    "clip_grad_norm_",
    "experts_forward",
    "fully_shard",
    "load",
    "parallelize",
    "patch",
    "pool_router_loss",
    "save",
    "shard_batch",
    "verify_context",
]
