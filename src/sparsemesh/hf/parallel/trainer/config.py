"""`ParallelismConfig`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch.distributed as dist
from transformers import Trainer, trainer

from sparsemesh.core.arguments import whole_number
from sparsemesh.hf.parallel.trainer.accelerator import divide_data, shard_model, shard_on_cpus, without_torchs_ring
from sparsemesh.hf.parallel.trainer.evaluation import evaluate
from sparsemesh.hf.parallel.trainer.losses import count_input_tokens, scaled_loss, shard_inputs
from sparsemesh.hf.parallel.trainer.resuming import load_state, save_model, train
from sparsemesh.hf.parallel.trainer.rows import make_loader
from sparsemesh.hf.parallel.trainer.samplers import exposing_sampler, train_sampler
from sparsemesh.hf.parallel.trainer.sizes import save_sizes


@dataclass(repr=False)
class ParallelismConfig(accelerate.ParallelismConfig):  # type: ignore[misc]
    """accelerate's, with expert parallelism, and with our ring attention over `cp_size` ranks.

    Give it to `TrainingArguments` or `SFTConfig` as `parallelism_config`, beside `fsdp=True`. The trainer then calls
    `parallelize`, `fully_shard`, `pool_router_loss` and `shard_batch`. It takes `dp_shard_size * cp_size` ranks.
    A model on the meta device is sharded first, and then gets its weights from `load`.

    Attributes:
        ep_size: Over how many of the `dp_shard_size` ranks the experts are spread.
    """

    ep_size: int = 1
    _is_sparsemeshs = True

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
        _take_over()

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
            raise ValueError("this ParallelismConfig shards with FSDP2; give fsdp=True")
        super()._validate_accelerator(accelerator)
        _take_over()  # A config that was unpickled has skipped `__post_init__`.


def _wrap(owner: Any, name: str, instead: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *arguments, **named: instead(stock, *arguments, **named)))


@cache
def _take_over() -> None:
    """Each goes on as before under any other config."""
    _wrap(accelerate.state.AcceleratorState, "__init__", shard_on_cpus)
    _wrap(accelerate.accelerator, "fsdp2_prepare_model", shard_model)
    _wrap(accelerate.accelerator, "prepare_data_loader", divide_data)
    _wrap(accelerate.Accelerator, "_prepare_cp", without_torchs_ring)
    _wrap(trainer, "load_fsdp_model", load_state)
    _wrap(trainer, "load_fsdp_optimizer", load_state)
    _wrap(Trainer, "_prepare_context_parallel_inputs", shard_inputs)
    _wrap(Trainer, "train", train)
    _wrap(Trainer, "save_model", save_model)
    _wrap(Trainer, "_save_optimizer_and_scheduler", save_sizes)
    _wrap(Trainer, "_get_train_sampler", train_sampler)
    _wrap(Trainer, "_get_dataloader", make_loader)
    _wrap(Trainer, "_get_dataloader", exposing_sampler)
    _wrap(Trainer, "compute_loss", scaled_loss)
    _wrap(Trainer, "_track_num_input_tokens", count_input_tokens)
    _wrap(Trainer, "evaluation_loop", evaluate)
