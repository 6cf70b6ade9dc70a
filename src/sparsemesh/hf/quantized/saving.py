"""`save_pretrained` for a model whose experts stay quantized: it writes the names, dtypes and bits that were read."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import PreTrainedModel, modeling_utils

from sparsemesh.hf.experts.packed import SCALES, has_packed
from sparsemesh.hf.quantized import dense, matrices
from sparsemesh.hf.quantized.choice import holder_of
from sparsemesh.hf.quantized.plan import PLAN, Plan
from sparsemesh.hf.quantized.schemes import sparing

State = dict[str, Tensor]


def _with_stored_names(plan: Plan, revert: Callable[[State], State], state: State) -> State:
    """Transformers undoes its own conversions. It may not give a renamed tensor back its name, so we do."""
    renamed = {plan.stored_names[name]: each for name, each in state.items() if name in plan.stored_names}
    return renamed | revert({name: each for name, each in state.items() if name not in plan.stored_names})


def _split(plan: Plan, state: State) -> tuple[State, State]:
    """The tensors of the packed matrices, and the others."""
    packed = {each.name + suffix for each in plan.matrices for suffix in ("", SCALES)}
    return {key: state[key] for key in packed & state.keys()}, {key: state[key] for key in state if key not in packed}


@torch.no_grad()
def _as_stored(plan: Plan, revert: Callable[[State], State], state: State) -> State:
    packed, others = _split(plan, state)
    checkpoint, stored = plan.checkpoint, _with_stored_names(plan, revert, others)
    for name in stored.keys() & checkpoint.headers.keys() - plan.dense_scales.keys():
        # Loading widens some, such as norms, to float32.
        dtype, value = checkpoint.headers[name].dtype, stored[name]
        if isinstance(dtype, torch.dtype) and dtype != value.dtype and value.to(dtype).to(value.dtype).equal(value):
            stored[name] = value.to(dtype)
    for weight in (each for each in plan.dense if each.name in stored):
        if found := dense.as_stored(weight, checkpoint, plan.dense_scales[weight.name], stored[weight.name]):
            del stored[weight.name]
            stored |= found
    for matrix in plan.matrices:
        for name in packed.keys() & {matrix.name, matrix.name + SCALES}:
            stored.update(matrices.write(matrix, checkpoint, name, packed[name]))
    return stored


@torch.no_grad()
def _changed(plan: Plan, revert: Callable[[State], State], state: State) -> list[str]:
    """The modules whose weights were read quantized and have been trained since. Offloaded ones cannot have been."""
    present = {name: each for name, each in _split(plan, state)[1].items() if not each.is_meta}
    stored = _with_stored_names(plan, revert, present) if plan.dense else {}
    return [
        weight.name.removesuffix(".weight")
        for weight in plan.dense
        if weight.name in stored
        and not dense.as_stored(weight, plan.checkpoint, plan.dense_scales[weight.name], stored[weight.name])
    ]


def watch_saving() -> None:
    """Wrap `save_pretrained`, and its undoing of the loader's conversions. Any other model passes through."""
    module: Any = modeling_utils
    base: Any = PreTrainedModel
    revert, save = module.revert_weight_conversion, base.save_pretrained

    @wraps(revert)
    def revert_weight_conversion(model: Any, state_dict: State) -> Any:
        plan = vars(model).get(PLAN)
        return revert(model, state_dict) if plan is None else _as_stored(plan, partial(revert, model), state_dict)

    @wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **named: Any) -> Any:
        plan = vars(model).get(PLAN)
        if getattr(model, "_hf_peft_config_loaded", False) or (plan is None and not has_packed(model)):
            return save(model, *arguments, **named)
        if plan is None:
            raise ValueError("a part of a model with quantized experts cannot be saved; save what from_pretrained gave")
        given = inspect.signature(save).bind(model, *arguments, **named).arguments
        for option, needed in (("save_original_format", True), ("distributed_checkpoint", False)):
            if given.get(option, needed) != needed:
                raise ValueError(
                    f"quantized experts are saved in the layout that they were read in; leave {option} out"
                )
        state = given.get("state_dict") or model.state_dict()
        if absent := [each.name for each in plan.matrices if each.name not in state]:
            raise ValueError(
                f"the model's state has no {absent[0]}, so from_pretrained could not open it; "
                "if the model has adapters, save the PeftModel, or unload them first"
            )
        if not (changed := _changed(plan, partial(revert, model), state)):
            return save(model, *arguments, **named)
        holder = holder_of(model.config)
        with mock.patch.object(holder, "quantization_config", sparing(holder.quantization_config, changed)):
            return save(model, *arguments, **named)

    module.revert_weight_conversion, base.save_pretrained = revert_weight_conversion, save_pretrained
