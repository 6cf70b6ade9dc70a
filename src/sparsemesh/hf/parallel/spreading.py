"""The steps that put a model on a mesh, as the trial, the planner and `Trainer` all take them."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from sparsemesh.hf.experts.adapters import transformers_model
from sparsemesh.hf.parallel.api import parallelize
from sparsemesh.hf.parallel.router_loss import has_router_loss, is_pooled, pool_around
from sparsemesh.hf.parallel.sharding import fully_shard


def spread(model: Any, mesh: DeviceMesh, **options: Any) -> None:
    """Expert and context parallelism as far as the mesh names them, FSDP2 with the options, and one router loss."""
    head = transformers_model(model, "wrap it only afterwards")
    if {"ep", "cp"} & set(mesh.mesh_dim_names or ()):
        parallelize(model, mesh)
    fully_shard(model, mesh, **options)
    if has_router_loss(head) and not is_pooled(head):
        pool_around(model, head, mesh)
