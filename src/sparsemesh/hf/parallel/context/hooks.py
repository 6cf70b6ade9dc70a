"""What a context-parallel model does before and after each forward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel

from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.groups import meeting_place
from sparsemesh.hf.experts.configs import copy_configs
from sparsemesh.hf.parallel.context.attention import attention_forward, describe_mask
from sparsemesh.hf.parallel.context.batch import PLAN
from sparsemesh.hf.parallel.context.indexed import give_documents, is_sparse
from sparsemesh.hf.parallel.context.mixers import shard_mixers
from sparsemesh.hf.parallel.context.models import text_model
from sparsemesh.hf.parallel.context.shard import ShardMask
from sparsemesh.hf.parallel.router_loss import is_pooled
from sparsemesh.ring.plan import SequencePlan

NAME = "sparsemesh_ring"
SHARD = "sequence_shard"
"""The keyword that takes the `ShardMask` past the head, whose `attention_mask` goes into the load-balancing loss."""
_APPLIED = "_sparsemesh_context_parallel"

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, describe_mask)

Call = tuple[tuple[Any, ...], dict[str, Any]]


def is_context_parallel(model: PreTrainedModel) -> bool:
    """Whether `parallelize_context` has been applied."""
    return hasattr(model.base_model, _APPLIED)


def parallelize_context(model: PreTrainedModel, members: dist.ProcessGroup) -> None:
    """Switch a model that `check_context` accepted to ring attention, in place."""
    copy_configs(list(model.modules()))
    text = text_model(model)
    text.set_attn_implementation(NAME)
    shard_mixers(text)
    hooks = _DecoderHooks(dist.get_process_group_ranks(members))
    decoder = getattr(text.base_model, "decoder", text.base_model)  # OPT's head skips its base model.
    if is_sparse(decoder):
        decoder.register_forward_pre_hook(give_documents, with_kwargs=True, prepend=True)
    decoder.register_forward_pre_hook(hooks.before, with_kwargs=True, prepend=is_sparse(decoder))
    decoder.register_forward_hook(hooks.after, with_kwargs=True)
    if text is not model:
        model.base_model.register_forward_pre_hook(_before_towers, with_kwargs=True)
    setattr(model.base_model, _APPLIED, True)
    # Before that of `pool_router_loss`, which reads the mask.
    model.register_forward_pre_hook(_before_head, with_kwargs=True, prepend=True)


def _before_head(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if kwargs.get("labels") is not None and kwargs.get("shift_labels") is None:
        raise ValueError("labels cannot be shifted within a shard: pass the batch that sparsemesh.hf.shard_batch gives")
    if isinstance(shard := kwargs.get("attention_mask"), ShardMask):
        kwargs = kwargs | {SHARD: shard, "attention_mask": shard.own if is_pooled(model.base_model) else shard.whole}
    return args, kwargs


def _hiding_nothing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Without a mask, transformers would take each jump in a shard's positions for the start of a document."""
    positions: Tensor = kwargs["position_ids"]
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((each for each in given if each is not None), positions[0] if positions.dim() > 2 else positions)
    return positions.new_ones(tokens.shape[:2], dtype=torch.bool)


def _before_towers(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Gemma 4 makes the masks before it calls its decoder of text."""
    if isinstance(shard := kwargs.get(SHARD, kwargs.get("attention_mask")), ShardMask) and "position_ids" in kwargs:
        kwargs = kwargs | {SHARD: shard, "attention_mask": _hiding_nothing(args, kwargs)}
    return args, kwargs


class _DecoderHooks:
    """A new plan waits for the device once, as its ranks agree on it. So batches of one layout share the first's."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        self._last: tuple[int, SequencePlan] | None = None
        self._finish: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        """A copy of the model starts afresh, since a plan's group cannot be copied."""
        return type(self), (self._ranks,)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        plan, positions = kwargs.get(PLAN), kwargs.get("position_ids")
        if not isinstance(plan, SequencePlan) or positions is None:
            raise ValueError(
                f"a context-parallel model needs {PLAN} and position_ids, and cannot generate: "
                "call it as model(**sparsemesh.hf.shard_batch(batch, mesh))"
            )
        if dist.get_process_group_ranks(plan.group) != self._ranks:
            raise ValueError(f"{PLAN} is for other ranks than the model's {self._ranks}: give shard_batch its mesh")
        if (attention := decoder.config._attn_implementation) != NAME:
            raise ValueError(
                f"this model is context-parallel, and its attention was then changed to {attention!r}, "
                f"which would see only this rank's tokens: call model.set_attn_implementation({NAME!r})"
            )
        if kwargs.get("use_cache") or any(isinstance(given, Cache) for given in kwargs.values()):
            raise ValueError("a context-parallel model keeps no KV cache: pass none, and leave use_cache off")
        kwargs, mask = dict(kwargs), kwargs.get("attention_mask")
        if isinstance(shard := kwargs.pop(SHARD, mask), ShardMask):
            plan = self._compare(shard, plan)
        elif mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2 and (mask == 1).all()):
            raise ValueError("attention_mask hides tokens of a shard: give it to shard_batch, with the whole batch")
        return args, kwargs | {PLAN: plan, "attention_mask": _hiding_nothing(args, kwargs), "use_cache": False}

    def _compare(self, shard: ShardMask, plan: SequencePlan) -> SequencePlan:
        device = meeting_place(plan.group)
        self._finish = None if is_capturing(device) else shard.compare(plan)
        if device.type == "cpu":  # The answer is here already.
            self._hear()
        if self._last is None or self._last[0] != shard.layout:
            self._hear()  # Ranks with different layouts would wait for each other in the ring.
            self._last = shard.layout, plan
        return self._last[1]

    def _hear(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        self._hear()  # The device has the whole forward queued behind the comparison.
        # The load-balancing loss is a product of means over all tokens, so unpooled it needs every rank's logits.
        if (logits := getattr(output, "router_logits", None)) and not is_pooled(decoder):
            plan, tokens = kwargs[PLAN], output.last_hidden_state.shape[:2]
            wholes = (plan.unshard(each.reshape(*tokens, -1), 1) for each in logits)
            # Copies, since FSDP2 warns of an output that is a view.
            output["router_logits"] = tuple(whole.flatten(0, 1).clone() for whole in wholes)
