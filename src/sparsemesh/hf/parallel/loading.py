"""`load`: what `from_pretrained` gives, in a model whose parameters are DTensors."""

import copy
import os
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AutoQuantizationConfig

from sparsemesh.hf.experts.adapters import factors_of, transformers_model, unwrapped
from sparsemesh.hf.experts.forward import NAME, experts_of
from sparsemesh.hf.experts.meta_factors import note_loaded
from sparsemesh.hf.experts.packed import has_packed
from sparsemesh.hf.parallel.shards import mesh_device, put, reshard, under_fsdp
from sparsemesh.hf.parallel.streaming import Stream, lacking
from sparsemesh.hf.quantized.choice import holder_of
from sparsemesh.hf.quantized.plan import PLAN, attach
from sparsemesh.hf.quantized.schemes import method_of

_SCALE = re.compile(r"(weight_\w+|\w*proj_(scale|block)\w*|q?scale(_weight)?)")
_RECOMPUTED = re.compile(r"(inv_freq|position_ids)$")
"""Buffers that old releases of transformers stored."""
_ADAPTERS = re.compile(r"\.(lora_|original_module\.|modules_to_save\.|token_adapter\.)")


def load(model: Any, name_or_dir: str | os.PathLike[str]) -> None:
    """Give a spread model the weights and buffers of `from_pretrained`, bit for bit, in the model's dtype.

    The model may be on the meta device, or have weights. Its parameters stay the same objects, so an optimizer may be
    made before. A rank holds its own shards, and one whole tensor at a time on its host. Experts that the model
    holds quantized stay so, and for any other model FP8, MXFP4 and compressed-tensors checkpoints are dequantized.
    LoRA's factors keep their values, and new ones on the meta device get PEFT's initial ones. There, its copies
    of `modules_to_save` get the checkpoint's weights.

    Raises:
        TypeError: It is not a transformers model.
        ValueError: The model is not spread, the checkpoint does not fit it, or an adapter was loaded onto the meta
            device. Its weights are then as they were.
        OSError: There is no such checkpoint, or it cannot be read.
    """
    whole_model, model = model, transformers_model(model, "load before you wrap it")
    reshard(whole_model)
    sharded = next((each for each in model.parameters() if isinstance(each, DTensor)), None)
    if sharded is None:
        raise ValueError("model has no sharded parameter; call parallelize first, or use from_pretrained")
    device, host, offloaded = mesh_device(sharded), torch.device("cpu"), under_fsdp(whole_model)

    def park(own: Tensor, part: Tensor) -> Tensor:
        # A device that holds the old weights may have no room for the new ones beside them.
        place = device if own.is_meta and not offloaded.get(own) else host
        # FSDP2 needs one dtype for a layer, so there the model's own stands if it holds the same values.
        if own in offloaded and own.dtype != part.dtype and part.to(own.dtype).to(part.dtype).equal(part):
            part = part.to(own.dtype)
        return part.to(place).contiguous()

    stream, name = Stream(partial(_find, model), park), os.fspath(name_or_dir)
    for own, initial in factors_of(model).items():
        if initial is None:
            stream.parts[own] = (own.to_local() if isinstance(own, DTensor) else own).detach().clone()
        else:
            stream.take(own, initial)
    stored, _ = PreTrainedConfig.get_config_dict(name)
    config = _config_for(model, stored)
    is_ours = has_packed(model) or (hasattr(config, "quantization_config") and bool(experts_of(model)))
    # Without a config.json, transformers would fail as it looks for these settings.
    settings = None if stored else getattr(model, "generation_config", None)
    try:
        twin, report = stream.read(
            model, name, config=config, generation_config=settings, experts_implementation=NAME if is_ours else "eager"
        )
    except SafetensorError as error:
        raise OSError(f"a file of name_or_dir {name!r} cannot be read, so fetch or save it again: {error}") from error
    if report["missing_keys"]:
        raise lacking(list(report["missing_keys"]))
    _check_unused(stream.unused, set(report["unexpected_keys"]))
    for own, whole in _left_in(twin, model, is_dequantized=hasattr(config, "quantization_config")):
        stream.take(own, whole)
    _fill_copies(model, stream.parts)
    _check_parts(model, stream.parts, offloaded)

    while stream.parts:
        own, part = stream.parts.popitem()
        put(own, part, host if offloaded.get(own) else device)
    note_loaded(model)
    _take_buffers(model, twin, device)
    if offloaded:
        whole_model.load_state_dict({}, strict=False)  # FSDP2 looks at its parameters anew after this.
    _take_scheme(model, twin)
    if model.can_generate():
        vars(model)["generation_config"] = twin.generation_config


def _take_scheme(model: PreTrainedModel, twin: PreTrainedModel) -> None:
    """Saving gives back what was read packed. A copy of what was dequantized must not be read as quantized."""
    for each in _configs(model.config):
        vars(each).pop("quantization_config", None)
    if PLAN in vars(twin):
        attach(model, vars(twin)[PLAN])
        model.config.quantization_config = holder_of(twin.config).quantization_config
    elif PLAN in vars(model):
        vars(model)[PLAN] = None


def _module_at(model: nn.Module, path: str) -> Any:
    """Wrappers change the names. Those of checkpointing and `torch.compile` hand attributes on, and PEFT's do not."""
    for name in filter(None, path.split(".")):
        model = unwrapped(model.get_submodule(name))
    return model


def _find(model: nn.Module, name: str) -> Tensor | None:
    path, _, leaf = name.rpartition(".")
    try:
        found = getattr(_module_at(model, path), leaf)
    except AttributeError:
        return None
    return found if isinstance(found, Tensor) else None


def _configs(config: PreTrainedConfig) -> tuple[PreTrainedConfig, ...]:
    return config, config.get_text_config(decoder=True)


def _config_for(model: PreTrainedModel, stored: dict[str, Any]) -> PreTrainedConfig:
    """The model's own, but for how the weights are stored, which only the checkpoint's config can say."""
    config, own = copy.deepcopy(model.config), getattr(holder_of(model.config), "quantization_config", None)
    for each in _configs(config):
        for key in ("quantization_config", "transformers_weights"):
            vars(each).pop(key, None)
    if file := stored.get("transformers_weights"):
        config.transformers_weights = file
    scheme = stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config")
    if has_packed(model):
        if scheme or (own and method_of(own) == NAME):  # The latter quantizes as it reads.
            config.quantization_config = scheme or own
    elif scheme and method_of(scheme) == NAME:
        raise ValueError(
            "name_or_dir has experts that ExpertsQuantConfig quantized, and the model's are not; "
            'make the model with from_pretrained(name_or_dir, device_map="meta", use_kernels=False)'
        )
    elif scheme:
        refusal = (
            f"name_or_dir is quantized with {scheme.get('quant_method')}, which transformers cannot dequantize as it "
            "loads; give a checkpoint in 16 or 32 bits, FP8, MXFP4 or compressed-tensors"
        )
        try:
            settings = AutoQuantizationConfig.from_dict(copy.deepcopy(scheme))
        except ValueError as error:
            raise ValueError(refusal) from error
        if not hasattr(settings, "dequantize"):
            raise ValueError(refusal)
        config.quantization_config = scheme | {"dequantize": True}
    return config


def _check_unused(unused: set[str], unexpected: set[str]) -> None:
    """Spare heads and layers are common. A scale whose weight was read without it is a wrong weight."""
    scales = {name for name in unused if _SCALE.fullmatch(name.rpartition(".")[2])}
    skipped = {name.rpartition(".")[0] for name in unused - scales}
    if orphans := sorted(name for name in scales & unexpected if name.rpartition(".")[0] not in skipped):
        raise ValueError(
            f"name_or_dir holds quantized weights, and transformers would not apply {orphans[0]} and "
            f"{len(orphans) - 1} more; mend the quantization_config in its config.json, or give a 16-bit checkpoint"
        )
    if spare := sorted(name for name in unused if not _RECOMPUTED.search(name)):
        warnings.warn(
            f"sparsemesh: the model has no place for {len(spare)} of the checkpoint's tensors, so they are not loaded, "
            f"and hf.save will not write them: {', '.join(spare[:3])}{', ...' * (len(spare) > 3)}",
            RuntimeWarning,
            stacklevel=3,
        )


def _left_in(twin: nn.Module, model: nn.Module, is_dequantized: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Our parameters, each with the twin's."""
    seen: dict[Tensor, Tensor] = {}
    for name, whole in twin.named_parameters(remove_duplicate=False):
        own = _find(model, name)
        if own is None and is_dequantized and _SCALE.fullmatch(name.rpartition(".")[2]):
            continue
        if own is None or own.shape != whole.shape:
            raise ValueError(
                f"from_pretrained gives {name} as {list(whole.shape)}, which the model does not have; "
                "load before you change the model, and from a checkpoint without adapters, which load_adapter reads"
            )
        if seen.setdefault(own, whole) is not whole:
            raise ValueError(
                f"the model ties {name} to another weight, and name_or_dir has different values for the two; "
                "make the model with tie_word_embeddings=False"
            )
        yield own, whole


def _fill_copies(model: nn.Module, parts: dict[Tensor, Tensor]) -> None:
    """PEFT's `modules_to_save` keeps a module beside copies of it, and only one of them has been read."""
    for wrapper in (each for each in model.modules() if "modules_to_save" in each._modules):
        original, copies = wrapper.get_submodule("original_module"), wrapper.get_submodule("modules_to_save")
        if [*wrapper.buffers()] or not all(each.is_meta for each in copies.parameters()):
            continue  # A copy that has values may have been trained.
        for name, own in original.named_parameters():
            alike = [own, *(each.get_parameter(name) for each in copies.children())]
            if (read := next((parts[each] for each in reversed(alike) if each in parts), None)) is not None:
                parts.update({each: read.to(each.dtype, copy=True) for each in alike if each not in parts})


def _check_parts(model: nn.Module, parts: dict[Tensor, Tensor], managed: dict[Tensor, bool]) -> None:
    if missing := [name for name, own in model.named_parameters() if own not in parts]:
        if added := next(filter(_ADAPTERS.search, missing), None):
            raise ValueError(
                f"load cannot give a value to {added}, which an adapter has added; load before you add that adapter, "
                "or give Trainer a model that is not on the meta device"
            )
        raise lacking(missing)
    for name, own in model.named_parameters():
        if parts[own].dtype != own.dtype and own in managed and (own.requires_grad or not own.is_meta):
            raise ValueError(
                f"from_pretrained keeps {name} in {parts[own].dtype}, and FSDP2 has it in {own.dtype}, which would "
                "round it; make the model in float32 and give mp_policy, or freeze that parameter on the meta device"
            )


def _take_buffers(model: nn.Module, twin: nn.Module, device: torch.device) -> None:
    for path, source in twin.named_modules():
        buffers = dict(source.named_buffers(recurse=False, remove_duplicate=False))
        for name, buffer in buffers.items():
            setattr(_module_at(model, path), name, buffer.to(device, copy=True))
        # Dynamic RoPE notes for which length it has changed its buffer.
        if buffers and hasattr(source, "max_seq_len_cached"):
            _module_at(model, path).max_seq_len_cached = source.max_seq_len_cached
