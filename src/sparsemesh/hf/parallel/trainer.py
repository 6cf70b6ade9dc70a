"""`ParallelismConfig`: `Trainer` on our mesh. The private names of `Trainer` and of accelerate stay here.

Both already divide the data, count the tokens and scale the loss for torch's own context parallelism. So we take only
their steps that shard the model and a batch.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any
from unittest import mock

import accelerate  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from sparsemesh.core.arguments import whole_number
from sparsemesh.hf.experts.adapters import transformers_model
from sparsemesh.hf.parallel.api import parallelize
from sparsemesh.hf.parallel.context.batch import shard_batch
from sparsemesh.hf.parallel.context.hooks import SHARD
from sparsemesh.hf.parallel.router_loss import has_router_loss, is_pooled, pool_around, weigh_pooled_loss
from sparsemesh.hf.parallel.sharding import fully_shard

_MESH, _PREPARED = "_sparsemesh_mesh", "_sparsemesh_prepared"
_NOT_FOLLOWED = {
    "cpu_ram_efficient_loading": "load the model on every rank",
    "activation_checkpointing": "use TrainingArguments' gradient_checkpointing",
    "ignored_modules": "let all modules be sharded",
}


@dataclass(repr=False)
class ParallelismConfig(accelerate.ParallelismConfig):  # type: ignore[misc]
    """accelerate's, with expert parallelism, and with our ring attention over `cp_size` ranks.

    Give it to `TrainingArguments` or `SFTConfig` as `parallelism_config`, beside `fsdp=True`. The trainer then calls
    `parallelize`, `fully_shard`, `pool_router_loss` and `shard_batch`. It takes `dp_shard_size * cp_size` ranks.

    Attributes:
        ep_size: Over how many of the `dp_shard_size` ranks the experts are spread.
    """

    ep_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dp_shard_size % whole_number("ep_size", self.ep_size, 1):
            raise ValueError(
                f"ep_size {self.ep_size} must divide dp_shard_size {self.dp_shard_size}, since its ranks are among "
                "those that read different sequences; give dp_shard_size as the number of ranks over cp_size"
            )
        for name in ("dp_replicate_size", "tp_size", "sp_size"):
            if getattr(self, name) > 1:
                raise ValueError(f"{name} must be 1 here; for that, use accelerate's own ParallelismConfig")

    def __repr__(self) -> str:
        return f"ParallelismConfig(dp_shard_size={self.dp_shard_size}, cp_size={self.cp_size}, ep_size={self.ep_size})"

    def build_device_mesh(self, device_type: str) -> Any:
        """accelerate's, which it makes before it checks anything."""
        if self.total_size != (ranks := dist.get_world_size() if dist.is_initialized() else 1):
            raise ValueError(
                f"dp_shard_size times cp_size is {self.total_size}, and there are {ranks} ranks; "
                f"start {self.total_size} with torchrun or accelerate launch, or give other sizes"
            )
        return super().build_device_mesh(device_type)

    def _validate_accelerator(self, accelerator: Any) -> None:
        if self.total_size > 1 and not accelerator.is_fsdp2:
            raise ValueError("this ParallelismConfig shards with FSDP2, which accelerate runs on GPUs; give fsdp=True")
        super()._validate_accelerator(accelerator)
        _take_over()


def _is_ours(accelerator: Any) -> bool:
    return isinstance(accelerator.parallelism_config, ParallelismConfig)


def _mesh_of(accelerator: Any) -> DeviceMesh:
    """Beside accelerate's, which has no `ep`."""
    if _MESH not in vars(accelerator):
        config = accelerator.parallelism_config
        sizes = {"dp": config.dp_shard_size // config.ep_size, "cp": config.cp_size, "ep": config.ep_size}
        names = tuple(name for name, size in sizes.items() if size > 1)
        shape = tuple(sizes[name] for name in names)
        setattr(accelerator, _MESH, init_device_mesh(accelerator.device.type, shape, mesh_dim_names=names))
    mesh: DeviceMesh = getattr(accelerator, _MESH)
    return mesh


def _divide_data(stock: Callable[..., Any], *arguments: Any, process_index: int, **options: Any) -> Any:
    """Accelerate gives `cp_size` neighbours the same batch, and our neighbours are those of `ep`."""
    if isinstance(config := accelerate.state.AcceleratorState().parallelism_config, ParallelismConfig):
        group, within = divmod(process_index, config.cp_size * config.ep_size)
        process_index = (group * config.ep_size + within % config.ep_size) * config.cp_size
    return stock(*arguments, process_index=process_index, **options)


def _shard_model(stock: Callable[..., Any], accelerator: Any, model: Any) -> Any:
    if not _is_ours(accelerator) or hasattr(model, _PREPARED):
        return stock(accelerator, model)
    plugin, inner = accelerator.state.fsdp_plugin, transformers_model(model, "leave torch_compile off")
    if any(isinstance(each, FSDPModule) for each in model.modules()):
        raise ValueError("model is sharded already; give it as it was loaded, and ParallelismConfig will shard it")
    for name, cure in _NOT_FOLLOWED.items():
        if getattr(plugin, name):
            raise ValueError(f"fsdp_config's {name} does not work with this ParallelismConfig; {cure}")
    if accelerator.mixed_precision != "no":  # As accelerate does.
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data = parameter.data.float()
    if {"ep", "cp"} & set((mesh := _mesh_of(accelerator)).mesh_dim_names or ()):
        parallelize(model, mesh)
    options = {
        "reshard_after_forward": plugin.reshard_after_forward,
        "offload_policy": plugin.cpu_offload,
        "mp_policy": plugin.mixed_precision_policy,
    }
    fully_shard(model, mesh, **{name: each for name, each in options.items() if each is not None})
    if has_router_loss(inner) and not is_pooled(inner):
        pool_around(model, inner, mesh)
    setattr(model, _PREPARED, True)
    return model


def _shard_inputs(stock: Callable[..., Any], trainer: Any, model: Any, inputs: Any) -> Any:
    if not _is_ours(accelerator := trainer.accelerator):
        return stock(trainer, model, inputs)
    # Trainer takes a model's whole loss for a sum over this rank's tokens, and multiplies it by the number of ranks.
    is_scaled = trainer.args.average_tokens_across_devices and trainer.model_accepts_loss_kwargs and "labels" in inputs
    weigh_pooled_loss(model, 1 / accelerator.num_processes if is_scaled else 1)
    if not accelerator.parallelism_config.cp_enabled:
        return nullcontext, inputs
    if trainer.label_smoother or trainer.compute_loss_func:
        raise ValueError(
            "label_smoothing_factor and compute_loss_func would shift the labels within a shard; "
            "leave them out, or give cp_size=1"
        )
    batch = shard_batch(inputs, _mesh_of(accelerator))
    shard = batch["attention_mask"]
    own = torch.ones_like(batch["position_ids"].expand_as(batch["labels"])) if shard.own is None else shard.own
    return nullcontext, batch | {SHARD: shard, "attention_mask": own}


def _joint_loss(
    trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any, return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    """That of all the ranks' batches, on each. TRL's evaluation neither counts their tokens nor shards them."""
    if SHARD not in inputs:
        if num_items_in_batch is None:
            num_items_in_batch = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        _, inputs = trainer._prepare_context_parallel_inputs(model, inputs)
    found = stock(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)
    loss = trainer.accelerator.reduce(found[0] if return_outputs else found, "mean")
    return (loss, found[1]) if return_outputs else loss


def _evaluate(
    stock: Callable[..., Any], trainer: Any, dataloader: Any, description: str,
    prediction_loss_only: bool | None = None, *rest: Any, **named: Any,
) -> Any:  # fmt: skip
    arguments = trainer, dataloader, description, prediction_loss_only, *rest
    if not _is_ours(trainer.accelerator):
        return stock(*arguments, **named)
    is_loss_only = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    if trainer.accelerator.parallelism_config.cp_enabled and not is_loss_only:
        raise ValueError(
            "under cp_size a rank has only its own tokens' logits; evaluate the loss alone, without compute_metrics "
            "or predict"
        )
    joint = partial(_joint_loss, trainer, trainer.compute_loss)
    # Given a count of tokens, TRL divides the router's loss by those steps.
    with mock.patch.multiple(trainer, create=True, compute_loss=joint, current_gradient_accumulation_steps=1):
        return stock(*arguments, **named)


def _without_torchs_ring(stock: Callable[..., Any], accelerator: Any, *prepared: Any) -> Any:
    return prepared if _is_ours(accelerator) else stock(accelerator, *prepared)


def _wrap(owner: Any, name: str, instead: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *arguments, **named: instead(stock, *arguments, **named)))


@cache
def _take_over() -> None:
    """Each goes on as before under any other config."""
    _wrap(accelerate.accelerator, "fsdp2_prepare_model", _shard_model)
    _wrap(accelerate.accelerator, "prepare_data_loader", _divide_data)
    _wrap(accelerate.Accelerator, "_prepare_cp", _without_torchs_ring)
    _wrap(Trainer, "_prepare_context_parallel_inputs", _shard_inputs)
    _wrap(Trainer, "evaluation_loop", _evaluate)
