"""Spreading a model over the named dimensions of a mesh."""

from typing import TypeVar

from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from sparsemesh.hf.context import split_context

Model = TypeVar("Model", bound=PreTrainedModel)


def parallelize(model: Model, mesh: DeviceMesh) -> Model:
    """Split a model's context over the dimension `cp`, in place. Other dimensions are left to DDP or FSDP2.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The mesh has no such dimension, or the model does something that the split cannot honour.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}: make one with init_device_mesh")
    if "cp" not in (mesh.mesh_dim_names or ()):
        raise ValueError(f"mesh has the dimensions {mesh.mesh_dim_names}: name one of them 'cp'")
    split_context(model, mesh["cp"])
    return model
