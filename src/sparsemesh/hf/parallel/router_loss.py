"""`pool_router_loss`: the load-balancing loss of all ranks' tokens together."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from sparsemesh.core.groups import Group, all_ranks_of, process_group
from sparsemesh.hf.parallel.context.batch import PLAN

Model = TypeVar("Model", bound=nn.Module)

_SETTINGS = ("router_aux_loss_coef", "num_experts_per_tok")
_OTHER_NAMES = {"router_aux_loss_coef": "aux_loss_coef"}
"""JetMoE's."""
_POOLED = "_sparsemesh_pooled"


def is_pooled(decoder: object) -> bool:
    """Whether `pool_router_loss` was called on the head above it."""
    return hasattr(decoder, _POOLED)


def has_router_loss(model: nn.Module) -> bool:
    """Whether its head adds transformers' usual load-balancing loss, when it is asked to `output_router_logits`."""
    if all({name, _OTHER_NAMES.get(name)} & vars(model).keys() for name in _SETTINGS):
        # Granite's head has the loss, but its decoder does not hand it the logits.
        return "router_logits" in getattr(model.base_model, "can_record_outputs", ())
    # A vision-language head may keep no settings of its own. Its config has them whether it has that loss or not.
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    return code is not None and {"load_balancing_loss_func", "text_config", *_SETTINGS} <= set(code.co_names)


def _setting(model: Any, name: str) -> Any:
    for each in (name, _OTHER_NAMES.get(name, name)):
        if hasattr(model, each):
            return getattr(model, each)
    return getattr(model.config.text_config, name)


def pool_router_loss(model: Model, mesh: Group = None) -> Model:
    """Balance the experts over all ranks' batches together, and not over each rank's own. Returns the same model.

    The load-balancing loss is a product of two means over the tokens, so the mean of the ranks' losses is not that of
    their joint batch, and changes with the mesh. After this it is: `loss` and `aux_loss` are this rank's terms of that
    mean. It takes one small all-reduce in each forward that has `output_router_logits`, which all ranks must run.

    Args:
        model: A transformers model with its head, before it is wrapped.
        mesh: A `DeviceMesh`, whose ranks all count, or a process group. Default: all ranks.

    Raises:
        ValueError: The model has no such loss, or it is pooled already.
    """
    if not isinstance(model, nn.Module) or not has_router_loss(model):
        raise ValueError(
            f"{type(model).__name__} has no load-balancing loss to pool; give a MoE model with its head, unwrapped"
        )
    if is_pooled(model.base_model):
        raise ValueError("model's load-balancing loss is pooled already; call pool_router_loss once")
    pool_around(model, model, mesh)
    return model


def pool_around(outer: nn.Module, head: Any, mesh: Group) -> None:
    """With the hooks on `outer`, since PEFT's wrapper calls the head's `forward`, and so passes its hooks by."""
    pool = _Pool(process_group(all_ranks_of(mesh) if isinstance(mesh, DeviceMesh) else mesh))
    outer.register_forward_pre_hook(pool.before, with_kwargs=True)
    # First, so that FSDP2's hook sees the loss that backward will start from.
    outer.register_forward_hook(pool.after, with_kwargs=True, prepend=True)
    head.base_model.register_forward_hook(pool.after_decoder)
    for each in head.modules():
        if isinstance(each, PreTrainedModel):  # A vision-language model has its decoder further in.
            setattr(each, _POOLED, pool)


def weighing_pooled_loss(model: nn.Module, weight: float) -> AbstractContextManager[object]:
    """Meanwhile it has that weight in `loss`, if it is pooled. `aux_loss` stays as it is."""
    pool = getattr(model, _POOLED, None)
    return mock.patch.object(pool, "weight", weight) if pool else nullcontext()


def pooled_term(model: nn.Module, output: Any) -> Tensor | float:
    """What the load-balancing loss has added to this output's `loss`, if it is pooled. Otherwise 0."""
    if not is_pooled(model) or not isinstance(aux_loss := getattr(output, "aux_loss", None), Tensor):
        return 0.0
    term: Tensor = _setting(model, "router_aux_loss_coef") * aux_loss
    return term


def _mask_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("attention_mask")


def showing_a_token(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """A hook that unmasks the first token of a batch that is all padding."""
    if not isinstance(mask := _mask_in(args, kwargs), Tensor) or mask.dim() != 2:
        return None
    shown = mask.clone()
    shown[0, :1] += ~mask.any()
    return ((args[0], shown, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"attention_mask": shown})


def _ranks(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _sums(layers: tuple[Tensor, ...], top_k: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Over all layers' tokens that count: how often each expert was chosen, and the sum of its probabilities."""
    tokens, experts = layers[0].shape
    weights = torch.ones(tokens, device=layers[0].device) if mask is None else mask.flatten().to(layers[0].device)
    weights = weights.float()[:, None]
    chosen, likelihood = weights.new_zeros(tokens, experts), weights.new_zeros(experts)
    for logits in layers:
        probabilities = logits.softmax(-1)
        chosen.scatter_add_(1, probabilities.detach().topk(top_k).indices, weights.expand(-1, top_k))
        likelihood = likelihood + (probabilities * weights).sum(0)
    return chosen.sum(0), likelihood


class _Pool:
    """The hooks around the head, which computes this rank's own loss. That is then exchanged for the pooled one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._mask: Any = None
        self._logits: Any = None
        self.weight = 1.0

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of the model shares the group."""
        return type(self)(self._group)

    def before(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        """Over no tokens at all, the head's own loss would be 0 / 0. So it is shown one of the padding."""
        self._mask = _mask_in(args, kwargs)
        return showing_a_token(model, args, kwargs)

    def after_decoder(self, decoder: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """TRL puts a head of its own in the model's place, which does not hand these on."""
        self._logits = getattr(output, "router_logits", None)

    def after(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        logits, self._logits = getattr(output, "router_logits", None) or self._logits, None
        if isinstance(output, tuple):
            raise ValueError("a model whose load-balancing loss is pooled cannot return a tuple; leave out return_dict")
        if not isinstance(own := getattr(output, "aux_loss", None), Tensor):
            return
        if (plan := kwargs.get(PLAN)) and not _ranks(plan.group) <= _ranks(self._group):
            raise ValueError(
                "the load-balancing loss is pooled without the ranks of 'cp'; give pool_router_loss the mesh"
            )
        if not logits:
            raise ValueError(f"{type(model).__name__} does not return its router_logits; leave out pool_router_loss")
        coefficient, top_k = (_setting(model, name) for name in _SETTINGS)
        chosen, likelihood = _sums(logits, top_k, self._mask)
        is_empty = ~chosen.any()
        dist.all_reduce(chosen, group=self._group)
        rows = (chosen.sum() / top_k).clamp(min=1)
        output["aux_loss"] = len(chosen) * (chosen / rows * likelihood).sum() * (self._group.size() / rows)
        if output.loss is not None:
            rest = output.loss - coefficient * own
            # Without `num_items_in_batch`, the mean over no labels is NaN too.
            pooled = self.weight * coefficient * output.aux_loss
            output["loss"] = rest.masked_fill(is_empty & rest.isnan(), 0) + pooled
