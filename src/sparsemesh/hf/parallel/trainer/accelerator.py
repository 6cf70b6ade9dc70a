"""accelerate's steps: dividing the data, and sharding the model."""

import os
from collections.abc import Callable
from typing import Any

import accelerate  # type: ignore[import-untyped]
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from sparsemesh.hf.experts.adapters import transformers_model
from sparsemesh.hf.parallel.layout import make_mesh, reader_of
from sparsemesh.hf.parallel.loading import load
from sparsemesh.hf.parallel.router_loss import showing_a_token
from sparsemesh.hf.parallel.spreading import spread

_MESH, _PREPARED = "_sparsemesh_mesh", "_sparsemesh_prepared"
_NOT_FOLLOWED = {
    "cpu_ram_efficient_loading": 'leave it out, and give from_pretrained device_map="meta" and use_kernels=False',
    "activation_checkpointing": "use TrainingArguments' gradient_checkpointing",
    "ignored_modules": "let all modules be sharded",
}


def is_ours(accelerator: Any) -> bool:
    """Whether it, or accelerate's state, has our `ParallelismConfig`."""
    return hasattr(accelerator.parallelism_config, "_is_sparsemeshs")


def mesh_of(accelerator: Any) -> DeviceMesh:
    """Beside accelerate's, which has no `ep`."""
    if _MESH not in vars(accelerator):
        config = accelerator.parallelism_config
        sizes = config.dp_shard_size // config.ep_size, config.cp_size, config.ep_size
        setattr(accelerator, _MESH, make_mesh(accelerator.device.type, *sizes))
    mesh: DeviceMesh = getattr(accelerator, _MESH)
    return mesh


def this_reader(accelerator: Any) -> int:
    """This rank's place among the `dp_shard_size` that read different sequences."""
    config = accelerator.parallelism_config
    return reader_of(accelerator.process_index, config.cp_size, config.ep_size)


def saves_as(trainer: Any, state_dict_type: str) -> bool:
    """Whether it is under FSDP, with checkpoints of this kind."""
    return trainer.is_fsdp_enabled and state_dict_type in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)


def keep_plugin(state: Any, plugin: Any) -> None:
    """Accelerate drops its FSDP plugin on CPU ranks. Give it to the state, as accelerate does on GPUs."""
    kinds = accelerate.DistributedType
    if plugin and state.distributed_type == kinds.MULTI_CPU:
        state.distributed_type = accelerate.PartialState().distributed_type = kinds.FSDP
        state.fsdp_plugin = plugin
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)


def shard_on_cpus(stock: Callable[..., None], state: Any, *arguments: Any, **options: Any) -> None:
    """FSDP2 runs there too, so a job can be tried without GPUs."""
    stock(state, *arguments, **options)
    if (plugin := options.get("fsdp_plugin")) and is_ours(state):
        keep_plugin(state, plugin)


def divide_data(stock: Callable[..., Any], *arguments: Any, process_index: int, **options: Any) -> Any:
    """Accelerate gives `cp_size` neighbours the same batch, and our neighbours are those of `ep`."""
    if is_ours(state := accelerate.state.AcceleratorState()):
        config = state.parallelism_config
        process_index = this_reader(state) * config.cp_size
        if config.cp_enabled:  # Its dispatcher would give every rank other rows.
            options["dispatch_batches"] = False
    return stock(*arguments, process_index=process_index, **options)


def shard_model(stock: Callable[..., Any], accelerator: Any, model: Any) -> Any:
    """Accelerate then gives the optimizer the new parameters, by their names."""
    if not is_ours(accelerator) or hasattr(model, _PREPARED):
        return stock(accelerator, model)
    plugin, inner = accelerator.state.fsdp_plugin, transformers_model(model, "leave torch_compile off")
    if any(isinstance(each, FSDPModule) for each in model.modules()):
        raise ValueError("model is sharded already; give it as it was loaded, and ParallelismConfig will shard it")
    if inner.config.is_encoder_decoder:
        raise ValueError(
            "model is an encoder-decoder, whose losses this ParallelismConfig cannot make one device's; "
            "take accelerate's own class"
        )
    for name, cure in _NOT_FOLLOWED.items():
        if getattr(plugin, name):
            raise ValueError(f"fsdp_config's {name} does not work with this ParallelismConfig; {cure}")
    is_empty = any(each.is_meta for each in model.parameters())
    if is_empty and not os.path.isdir(inner.name_or_path):  # A model does not remember its revision.
        raise ValueError(
            f"model is on the meta device, and its name_or_path {inner.name_or_path!r} is no folder to load it from; "
            "give from_pretrained a folder, such as that of huggingface_hub.snapshot_download"
        )
    if accelerator.mixed_precision != "no":  # As accelerate does.
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data = parameter.data.float()
    options = {
        "reshard_after_forward": plugin.reshard_after_forward,
        "offload_policy": plugin.cpu_offload,
        "mp_policy": plugin.mixed_precision_policy,
    }
    spread(model, mesh_of(accelerator), **{name: each for name, each in options.items() if each is not None})
    # Flash attention cannot run on no tokens at all, which is what a last batch's filler has.
    model.register_forward_pre_hook(showing_a_token, with_kwargs=True)
    if is_empty:
        settings = {"generation_config": inner.generation_config} if inner.can_generate() else {}
        load(model, inner.name_or_path)
        vars(inner).update(settings)  # Trainer has given them the tokenizer's special tokens.
    setattr(model, _PREPARED, True)
    return model


def without_torchs_ring(stock: Callable[..., Any], accelerator: Any, *prepared: Any) -> Any:
    """Its hooks would take away the masks, which tell our attention its window."""
    return prepared if is_ours(accelerator) else stock(accelerator, *prepared)
