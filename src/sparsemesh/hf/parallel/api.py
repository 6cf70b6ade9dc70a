"""`parallelize`: spreading a transformers model over the named dimensions of a mesh."""

from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from sparsemesh.core.groups import check_mesh, process_group
from sparsemesh.hf.experts.adapters import adopt, check_spreadable, transformers_model, wrappers_in
from sparsemesh.hf.experts.bypass import guard
from sparsemesh.hf.experts.forward import NAME, asks, experts_of, spread_parameters
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.hf.experts.spread_unfused import check_steps
from sparsemesh.hf.parallel.context.hooks import is_context_parallel, parallelize_context
from sparsemesh.hf.parallel.context.models import check_context
from sparsemesh.hf.parallel.misuse import replacing_parameters
from sparsemesh.hf.parallel.saving import guard_saving
from sparsemesh.moe.parallel.api import ExpertParallel
from sparsemesh.moe.parallel.sharded import as_sharded, is_sharded

Model = TypeVar("Model", bound=torch.nn.Module)


def count_experts(modules: list[Any]) -> int:
    """Refuse experts that cannot be spread, before anything is changed."""
    if not modules:
        raise ValueError("model has no experts that transformers lets us replace; give a mesh without 'ep'")
    if any(is_sharded(parameter) for module in modules for parameter in module.parameters()):
        raise ValueError("model's experts are sharded already; call parallelize once, and before fully_shard")
    for module in modules:
        check_steps(module)
    if len(counts := {int(module.down_proj.shape[0]) for module in modules}) > 1:
        raise ValueError(f"model's layers must all have one number of experts, and have {sorted(counts)}")
    return counts.pop()


def _spread_experts(model: Any, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    modules = experts_of(model)
    count = count_experts(modules)
    if not all(map(find_gate, modules)) and options.get("transport") == "symmetric":
        raise ValueError("transport='symmetric' cannot take model's experts, which run unfused; use 'collectives'")
    check_spreadable(model)
    parallel = ExpertParallel(count, group=mesh, **options)
    model.set_experts_implementation(NAME)
    if not all(map(asks, modules)):
        raise ValueError("model does not let its experts' implementation be set, so they cannot be spread")
    held, shards = parallel.local_experts, dict[torch.Tensor, torch.Tensor]()
    for module in modules:
        for name, whole in spread_parameters(module).items():
            if whole not in shards:  # Tied experts stay tied.
                local = whole.detach()[held.start : held.stop].clone(memory_format=torch.contiguous_format)
                shards[whole] = as_sharded(local, mesh, whole.requires_grad)
            setattr(module, name, shards[whole])
        module.expert_parallel = parallel
        guard(module)
    for wrapper in wrappers_in(model):
        adopt(wrapper)
    model.expert_parallel = parallel


def parallelize(model: Model, mesh: DeviceMesh, **options: Any) -> Model:
    """Spread a transformers model over a mesh, in place, and return it. Every rank of the mesh calls this together.

    Over the dimension named "ep", each rank keeps its local experts of every layer, as DTensors, and takes batches
    of its own. The experts' gradients are averaged over those ranks. Averaging the other parameters' is left to
    `fully_shard`, which comes afterwards. Over the dimension named "cp", each sequence is sharded for ring attention,
    and the model then takes batches from `shard_batch`.

    Args:
        model: On any device. On the meta device nothing is allocated, and `load` then reads only this rank's shards.
            PEFT's LoRA may come before or after, and each rank keeps its local experts' factors.
        mesh: With a dimension named "ep", or "cp", or both. Others are left alone.
        **options: For the `ExpertParallel` that all layers share, which becomes `model.expert_parallel`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The mesh has neither dimension, or the model cannot be spread over it. It is then left as it was.
    """
    check_mesh(mesh)
    inner = transformers_model(model, "wrap it only afterwards")
    names = mesh.mesh_dim_names or ()
    if "ep" not in names and "cp" not in names:
        raise ValueError(f"mesh needs a dimension named 'ep' or 'cp', and has {names}; give mesh_dim_names")
    if options and "ep" not in names:
        raise ValueError(f"{next(iter(options))} is for the experts, but mesh has no dimension named 'ep'")
    if (inner.tp_size or 1) > 1:
        # Its ranks sum their parts of each token, and ours hold different tokens.
        raise ValueError(f"model is tensor-parallel over {inner.tp_size} ranks; load it without tp_size or tp_plan")
    if (stages := getattr(getattr(inner.config, "distributed_config", None), "pp_size", 1)) > 1:
        raise ValueError(f"model is a pipeline of {stages} stages; load it without pp_size")
    if "cp" in names:
        if is_context_parallel(inner):
            raise ValueError("model is context-parallel already; call parallelize once")
        check_context(inner)
    if "ep" in names:
        with replacing_parameters(model):
            _spread_experts(inner, mesh["ep"], options)
    if "cp" in names:
        parallelize_context(inner, process_group(mesh["cp"]))
    guard_saving(model)
    return model
