"""Splitting a model's sequences among ranks: what is checked once, and what is done around each forward."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, GenerationMixin, PreTrainedModel

from sparsemesh.hf.context_attention import attention_forward, describe_mask
from sparsemesh.hf.context_batch import PLAN, check_mask
from sparsemesh.hf.patching import copy_configs
from sparsemesh.hf.router_loss import is_pooled
from sparsemesh.ring.plan import SequencePlan

NAME = "sparsemesh_ring"
_LAYERS = {"full_attention", "sliding_attention"}
_ROPES_BY_LENGTH = {"dynamic", "longrope"}

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, describe_mask)


def check_context(model: PreTrainedModel) -> None:
    """Raise ValueError if its tokens meet in a way that the ring cannot honour."""
    if reason := _why_not(model):
        raise ValueError(
            f"the context of {type(model).__name__} cannot be split, as {reason}: leave `cp` out of the mesh"
        )


def split_context(model: PreTrainedModel, members: dist.ProcessGroup) -> None:
    """Switch a decoder that `check_context` accepted to ring attention, in place."""
    copy_configs(list(model.modules()))
    model.set_attn_implementation(NAME)
    model.base_model.register_forward_pre_hook(
        partial(_before_decoder, dist.get_process_group_ranks(members)), with_kwargs=True
    )
    model.base_model.register_forward_hook(_after_decoder, with_kwargs=True)
    model.register_forward_pre_hook(_before_head, with_kwargs=True)


def _why_not(model: PreTrainedModel) -> str:
    config, modules = model.config, list(model.modules())
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)} & _ROPES_BY_LENGTH
    layers = set(getattr(config, "layer_types", None) or ()) - _LAYERS
    reasons = {
        "it is split already": config._attn_implementation == NAME,
        "its attention does not go through AttentionInterface": not model._can_set_attn_implementation(),
        "it is more than a decoder of text": config.is_encoder_decoder or config.get_text_config() is not config,
        "its head is not that of a causal language model": not (
            model.base_model is model or isinstance(model, GenerationMixin)
        ),
        f"it has layers of {' and '.join(sorted(layers))}": layers,
        "it has convolutions over the tokens": any(isinstance(module, nn.Conv1d) for module in modules),
        "it has attention sinks": any(getattr(module, "sinks", None) is not None for module in modules),
        f"its {' and '.join(map(str, ropes))} RoPE would go by each shard's own last position": ropes,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _before_head(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if kwargs.get("labels") is not None and kwargs.get("shift_labels") is None:
        raise ValueError("labels cannot be shifted within a shard: pass the batch that sparsemesh.hf.shard_batch gives")


def _before_decoder(
    ranks: list[int], decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    plan, positions = kwargs.get(PLAN), kwargs.get("position_ids")
    if not isinstance(plan, SequencePlan) or positions is None:
        raise ValueError(
            f"a model whose context is split needs {PLAN} and position_ids, and cannot generate: "
            "call it as model(**sparsemesh.hf.shard_batch(batch, mesh))"
        )
    if dist.get_process_group_ranks(plan.group) != ranks:
        raise ValueError(f"{PLAN} is for other ranks than the model's {ranks}: give shard_batch the same mesh")
    if kwargs.get("use_cache") or any(isinstance(given, Cache) for given in kwargs.values()):
        raise ValueError("a model whose context is split keeps no cache: pass none, and leave use_cache off")
    check_mask(kwargs.get("attention_mask"))
    # Without a mask, transformers would take each jump in a shard's positions for the start of a document.
    everything = torch.ones_like(positions, dtype=torch.bool)
    return args, kwargs | {"attention_mask": everything, "use_cache": False}


def _after_decoder(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """The load-balancing loss is a product of means over all tokens, so unpooled it needs every rank's logits."""
    if (logits := getattr(output, "router_logits", None)) and not is_pooled(decoder):
        plan, tokens = kwargs[PLAN], output.last_hidden_state.shape[:2]
        wholes = (plan.unshard(each.reshape(*tokens, -1), 1) for each in logits)
        # Copies, since FSDP2 warns of an output that is a view.
        output["router_logits"] = tuple(whole.flatten(0, 1).clone() for whole in wholes)
