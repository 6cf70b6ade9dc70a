"""`patch` for models with sparse attention. Importing this also offers `experts_implementation="sparsemesh"`."""

from sparsemesh.extras import require

require("hf")

from torch.nn.modules.module import register_module_module_registration_hook  # noqa: E402
from transformers.integrations.moe import ExpertsInterface  # noqa: E402

from sparsemesh.hf.checkpoints import load, save  # noqa: E402
from sparsemesh.hf.clipping import clip_grad_norm_  # noqa: E402
from sparsemesh.hf.context_batch import shard_batch  # noqa: E402
from sparsemesh.hf.experts import experts_forward  # noqa: E402
from sparsemesh.hf.liger import watch_new_model  # noqa: E402
from sparsemesh.hf.parallel import parallelize  # noqa: E402
from sparsemesh.hf.patching import patch  # noqa: E402
from sparsemesh.hf.router_loss import pool_router_loss  # noqa: E402
from sparsemesh.hf.sharding import fully_shard  # noqa: E402

ExpertsInterface.register("sparsemesh", experts_forward)
register_module_module_registration_hook(watch_new_model)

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
]
