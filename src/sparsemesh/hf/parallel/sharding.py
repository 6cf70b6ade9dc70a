"""`fully_shard`: FSDP2 for a model that `parallelize` has spread."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from packaging.version import Version
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from transformers.modeling_layers import GradientCheckpointingLayer

from sparsemesh.core.groups import all_ranks_of, check_mesh
from sparsemesh.hf.experts.adapters import unwrapped, wrappers_in
from sparsemesh.hf.experts.forward import experts_of, is_spread
from sparsemesh.hf.experts.packed import has_packed
from sparsemesh.hf.parallel.misuse import replacing_parameters
from sparsemesh.hf.parallel.saving import guard_saving
from sparsemesh.moe.parallel.sharded import is_sharded

Model = TypeVar("Model", bound=nn.Module)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, in order."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def decoder_layers(model: Any) -> list[nn.Module]:
    """Those that every forward runs. A vision tower's run only if the batch has images."""
    return layers_of(model.get_decoder() if hasattr(model, "get_decoder") else model) or layers_of(model)


def even_cut(shape: Sequence[int], parts: int) -> Shard | None:
    """A rank may hold fewer experts than there are parts. Cut by expert, they would be padded to one for each part."""
    return next((Shard(dim) for dim, size in enumerate(shape) if size % parts == 0), None)


def _cut_experts(parts: int, parameter: Any) -> Shard | None:
    if is_sharded(parameter):
        return even_cut(parameter.to_local().shape, parts)
    return even_cut(parameter.shape, parts) if parameter.dim() == 3 else None


def _replicas(mesh: DeviceMesh) -> DeviceMesh:
    """The ranks that hold the same experts as this one."""
    if others := tuple(name for name in mesh.mesh_dim_names or () if name != "ep"):
        return all_ranks_of(mesh[others])
    return mesh._unflatten(0, (1, mesh.size()), ("replicas", "ep"))["replicas"]


def _spread_units(model: nn.Module) -> list[nn.Module]:
    """The spread experts, each with the adapter's layers around it, whose factors are spread in the same way."""
    outermost = {unwrapped(wrapper): wrapper for wrapper in reversed(wrappers_in(model))}
    return [outermost.get(module, module) for module in experts_of(model) if is_spread(module)]


def check_packed_shards() -> None:
    """Raise ValueError unless this torch's FSDP2 takes quantized experts."""
    if Version(torch.__version__).release < (2, 12):
        raise ValueError(
            f"torch {torch.__version__} cannot shard the integers of quantized experts; install torch>=2.12"
        )


def _check(model: nn.Module, mesh: DeviceMesh, spread: list[nn.Module], options: dict[str, Any]) -> None:
    if any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
        raise ValueError("model is under FSDP2 already; call fully_shard once")
    if taken := {"mesh", "shard_placement_fn"} & options.keys():
        raise ValueError(f"{taken.pop()} is chosen here; leave it out, or apply torch's fully_shard yourself")
    if has_packed(model):
        check_packed_shards()
    has_ep = "ep" in (mesh.mesh_dim_names or ())
    if has_ep and not spread:
        raise ValueError("mesh has a dimension 'ep', but model's experts are not spread; call parallelize first")
    for parameter in (parameter for module in spread for parameter in module.parameters() if is_sharded(parameter)):
        own: Any = parameter
        if not has_ep or own.device_mesh != mesh["ep"]:
            raise ValueError("model's experts are spread over another mesh; give the one that parallelize was given")
        if even_cut(own.to_local().shape, parts := mesh.size() // own.device_mesh.size()) is None:
            raise ValueError(
                f"a rank's experts have a tensor of {list(own.to_local().shape)}, which the {parts} ranks that share "
                "it do not divide in any dimension; give mesh other sizes"
            )


def _check_ties(model: nn.Module, units: set[nn.Module]) -> None:
    """FSDP2 gathers a parameter for one unit only, and would say so only at the first step."""
    homes: dict[nn.Parameter, tuple[nn.Module, str]] = {}

    def visit(module: nn.Module, path: str, unit: nn.Module) -> None:
        unit = module if module in units else unit
        for name, parameter in module.named_parameters(path, recurse=False):
            if (home := homes.setdefault(parameter, (unit, name)))[0] is not unit:
                raise ValueError(
                    f"model ties {name} to {home[1]} in another layer, and FSDP2 shards each layer by itself; "
                    "untie them, or apply torch's fully_shard to the whole"
                )
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."), unit)

    visit(model, "", model)


def _check_dtypes(model: nn.Module, units: list[nn.Module]) -> None:
    """FSDP2 would object only at the first step, and name no parameter. Inner units come first."""
    left = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for unit in units:
        names = {each.dtype: left.pop(each) for each in unit.parameters() if each in left}
        if len(names) > 1:
            raise ValueError(
                f"model trains {' and '.join(f'{name} in {dtype}' for dtype, name in names.items())}, and FSDP2 needs "
                "one dtype there; cast or freeze one of them, or load the model in float32 and give mp_policy"
            )


def _prefetch(model: Any, units: list[list[Any]]) -> None:
    """Left to itself, FSDP2 would gather a layer's experts only just before they run."""
    for unit, following in pairwise([[model], *units]):
        unit[0].set_modules_to_forward_prefetch(following)
    # Not from the model, whose hook runs again for each layer's router logits.
    for unit, following in pairwise([*reversed(units), []]):
        unit[0].set_modules_to_backward_prefetch([*unit[1:], *following])


def fully_shard(model: Model, mesh: DeviceMesh, **options: Any) -> Model:
    """Apply FSDP2 to each layer and to the whole, in place, after `parallelize`. Every rank calls this together.

    Experts that are spread over "ep" are sharded over the mesh's other dimensions, and all else over all its ranks.
    So each gradient is one device's, for the mean of the ranks' losses. Make the optimizer afterwards.

    Args:
        model: A transformers model, or a module that holds one.
        mesh: The one that `parallelize` was given. Without "ep" and "cp", any mesh of data-parallel ranks.
        **options: For torch's `fully_shard`, such as `mp_policy` and `reshard_after_forward`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model is sharded already, does not suit the mesh, ties layers together, or trains two dtypes in
            a layer. It is then left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    check_mesh(mesh)
    spread = _spread_units(model)
    layers = layers_of(model)
    _check(model, mesh, spread, options)
    _check_ties(model, {*spread, *layers})
    _check_dtypes(model, [*spread, *reversed(layers), model])

    def shard(module: nn.Module, over: DeviceMesh) -> None:
        fsdp.fully_shard(module, mesh=over, shard_placement_fn=partial(_cut_experts, over.size()), **options)

    everyone = all_ranks_of(mesh)
    with replacing_parameters(model):
        if spread:
            replicas = _replicas(mesh)
            for module in spread:
                shard(module, replicas)
        for layer in reversed(layers):  # One may lie within another.
            shard(layer, everyone)
        shard(model, everyone)
    guard_saving(model)
    units = [[layer, *_spread_units(layer)] for layer in decoder_layers(model)]
    _prefetch(model, units)
    return model
