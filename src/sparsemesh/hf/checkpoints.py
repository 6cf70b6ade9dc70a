"""Reading and writing transformers' own checkpoints, for a model whose parameters are DTensors.

transformers' loader converts old layouts and reads only a DTensor's shard, but only `from_pretrained` calls it. Its
private names stay here.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GenerationConfig, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping

from sparsemesh.moe.parallel.sharded import is_sharded


def _device_of(model: Any) -> torch.device:
    meshes = [parameter.device_mesh for parameter in model.parameters() if is_sharded(parameter)]
    if not meshes:
        raise ValueError("model has no sharded parameter; call parallelize first, or use from_pretrained")
    is_on_gpu = meshes[0].device_type == "cuda"
    return torch.device("cuda", torch.cuda.current_device()) if is_on_gpu else torch.device("cpu")


def _files_of(name_or_dir: str | os.PathLike[str]) -> tuple[Any, Any]:
    """The weights' files, and their index."""
    return modeling_utils._get_resolved_checkpoint_files(
        str(name_or_dir), variant=None, gguf_file=None, use_safetensors=None, user_agent=None, is_remote_code=False
    )


def check_files(folder: str) -> None:
    """Raise OSError if a folder's weights are missing or cut short. Only the headers of safetensors files are read."""
    for file in _files_of(folder)[0]:
        if file.endswith(".safetensors"):
            try:
                modeling_utils.load_state_dict(file, map_location="meta")
            except Exception as error:  # safetensors has a type of its own.
                raise OSError(f"{os.path.basename(file)} cannot be read, so fetch or save it again: {error}") from error


def load(model: Any, name_or_dir: str | os.PathLike[str]) -> None:
    """Fill a model that was made on the meta device, and then spread, from what `from_pretrained` would read.

    Each rank reads only its own shards from safetensors files, onto the mesh's device and in the model's dtypes. So no
    rank ever holds all the experts. Make the optimizer afterwards.

    Raises:
        ValueError: The model is not spread, or the checkpoint lacks some of its weights.
        OSError: There is no such checkpoint.
    """
    device, frozen = _device_of(model), [name for name, each in model.named_parameters() if not each.requires_grad]
    files, index = _files_of(name_or_dir)
    settings = modeling_utils.LoadStateDictConfig(
        pretrained_model_name_or_path=str(name_or_dir),
        sharded_metadata=index,
        device_map={"": device},
        dtype=model.dtype,
        dtype_plan=model._get_dtype_plan(model.dtype),
        weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
    )
    found, _ = model._load_pretrained_model(model, None, files, settings)
    found = model._finalize_model_loading(model, settings, found)
    if missing := sorted(found.missing_keys):
        raise ValueError(
            f"name_or_dir has no {missing[0]}, and lacks {len(missing)} of the model's weights in all; "
            "make the model from that checkpoint's config"
        )
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    if model.can_generate():
        try:
            model.generation_config = GenerationConfig.from_pretrained(name_or_dir)
        except OSError:  # It has none, and the model's own stands.
            return


@torch.no_grad()
def save(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a checkpoint that stock `from_pretrained` opens. Every rank calls this together, and rank 0 writes.

    A device holds one whole tensor at a time, and rank 0's host all of them. `options` go to `save_pretrained`.

    Raises:
        OSError: On every rank, if rank 0 could not write.
    """
    is_writer, state, gathered = dist.get_rank() == 0, model.state_dict(keep_vars=True), dict[int, Tensor]()
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():  # Tied weights stay one tensor.
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor
        if is_writer:
            gathered[id(tensor)] = whole.detach().cpu()
    failure: list[str | None] = [None]
    if is_writer:
        try:
            os.makedirs(folder, exist_ok=True)  # Given a file, `save_pretrained` only logs an error.
            model.save_pretrained(
                folder, state_dict={key: gathered[id(each)] for key, each in state.items()}, **options
            )
        except Exception as error:  # The other ranks are waiting to hear.
            failure = [f"{type(error).__name__}: {error}"]
    dist.broadcast_object_list(failure, src=0)
    if failure[0]:
        raise OSError(f"rank 0 could not save to folder {str(folder)!r} ({failure[0]})")
