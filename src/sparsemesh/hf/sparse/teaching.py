"""Training a model's indexers: the hooks that begin a `Lesson` in each forward, and tie its loss to the model's."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import GenerationMixin, PreTrainedModel

from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.freezing import freeze, is_adapter, thaw
from sparsemesh.hf.sparse.lesson import LESSON, Lesson
from sparsemesh.hf.sparse.likelihoods import followed_by
from sparsemesh.hf.sparse.releases import cache_in

_COURSE, _PREDICTS = "_sparsemesh_course", "_sparsemesh_predicts"
_IGNORED = -100
_NOTHING_LEARNS = (
    "indexer_loss has no parameter to train: under PEFT, put the indexer's linear layers, such as wq_b, in "
    'target_modules, or "indexer" in modules_to_save; otherwise unfreeze the indexer, or patch with indexer_loss=0'
)

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Course:
    """What a decoder keeps from call to call."""

    def __init__(self, positional: tuple[str, ...], weight: float) -> None:
        self.positional, self.weight = positional, weight
        self.latest: Tensor | None = None
        self.order: _Order | None = None

    def __reduce__(self) -> tuple[type, tuple[tuple[str, ...], float]]:
        """A copy of the model has run no forward."""
        return type(self), (self.positional, self.weight)


class _Order:
    """What the head knows of a call and the decoder does not, and on the way back the decoder's weighted sum."""

    def __init__(self, targets: Any = None, items: Any = None) -> None:
        self.targets, self.items = targets, items
        self.totals: list[tuple[Lesson, Tensor]] = []


def _indexers(root: nn.Module) -> list[nn.Module]:
    """With PEFT's wrappers around them."""
    return [each for name, each in root.named_modules() if name.endswith(".indexer")]


def check_teachable(model: nn.Module, decoders: dict[nn.Module, Family]) -> None:
    """Raise ValueError unless the loss fits this model, which may not be patched yet."""
    for decoder in decoders or [model]:
        if not (decoders and any(list(each.parameters()) for each in _indexers(decoder))):
            name = getattr(getattr(decoder, "config", None), "model_type", None) or type(decoder).__name__
            raise ValueError(
                f"indexer_loss trains the parameters of an indexer, and {name} has none that patch runs: "
                "leave indexer_loss out"
            )
        adapted = any(is_adapter(part) for each in _indexers(decoder) for part in each.modules())
        if any(map(is_adapter, model.modules())) and not adapted:
            raise ValueError(_NOTHING_LEARNS)


def set_weight(model: nn.Module, decoders: dict[nn.Module, Family], weight: float) -> None:
    """Turn the loss on, or with 0 off, in a model that has been patched."""
    has_adapters = any(map(is_adapter, model.modules()))
    for decoder, family in decoders.items():
        if (course := vars(decoder).get(_COURSE)) is None:
            if not weight:
                continue
            course = vars(decoder)[_COURSE] = _Course(family.positional(), 0.0)
            decoder.register_forward_pre_hook(_before_decoder, with_kwargs=True, prepend=True)
            decoder.register_forward_hook(_after_decoder, with_kwargs=True, prepend=True)
        if bool(weight) != bool(course.weight):
            for indexer in _indexers(decoder):
                thaw(indexer, only_adapters=has_adapters) if weight else freeze(indexer)
        course.weight, course.latest = weight, None
    _watch_tuners()
    for owner in model.modules():
        if (isinstance(owner, PreTrainedModel) or _is_tuner(owner)) and owner not in decoders and _courses(owner):
            _hook_head(owner, any(isinstance(each, GenerationMixin) for each in owner.modules()))


def indexer_loss(model: nn.Module) -> Tensor:
    """The indexers' loss in the latest training forward of a model that `patch` was given `indexer_loss` for.

    It is the mean over the layers that have an indexer, and over the tokens as in the language loss, without the
    weight. Its gradient is part of that of the model's `loss` already. A loss that you compute yourself must add it.

    Args:
        model: The model, or a module that holds it.

    Returns:
        A scalar on the model's device, which has a gradient. Reading it does not wait for the device.

    Raises:
        TypeError: The model is no module.
        ValueError: The loss is off, or no forward has computed it yet.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if not (courses := [each for each in _courses(model) if each.weight]):
        raise ValueError("model does not train its indexer: call sparsemesh.hf.patch(model, indexer_loss=1.0) first")
    if not (losses := [each.latest for each in courses if each.latest is not None]):
        raise ValueError("model has no indexer loss yet: run a forward in training mode, with gradients on")
    return sum(losses[1:], losses[0])


def _courses(model: nn.Module) -> list[_Course]:
    return [vars(each)[_COURSE] for each in model.modules() if _COURSE in vars(each)]


def _is_tuner(module: nn.Module) -> bool:
    """PEFT's calls the head's `forward`, and so passes its hooks by."""
    return hasattr(type(module), "inject_adapter")


@cache
def _watch_tuners() -> None:
    register_module_module_registration_hook(_before_registering)


def _before_registering(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "model" and child is not None and _PREDICTS in vars(child) and _is_tuner(parent):
        _hook_head(parent, vars(child)[_PREDICTS])


def _hook_head(head: nn.Module, predicts_tokens: bool) -> None:
    if _PREDICTS not in vars(head):
        vars(head)[_PREDICTS] = predicts_tokens
        head.register_forward_pre_hook(_before_head, with_kwargs=True)
        # First, so that FSDP2's hook sees the loss that backward will start from.
        head.register_forward_hook(_after_head, with_kwargs=True, prepend=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _order(head: nn.Module, kwargs: dict[str, Any]) -> _Order:
    labels, targets = kwargs.get("labels"), kwargs.get("shift_labels")
    if not vars(head)[_PREDICTS]:
        return _Order()
    if targets is None and labels is not None:
        targets = F.pad(labels[..., 1:], (0, 1), value=_IGNORED)
    return _Order(targets, kwargs.get("num_items_in_batch"))


def _before_head(head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if LESSON in kwargs or not (torch.is_grad_enabled() and (head.training or kwargs.get("labels") is not None)):
        return None
    return args, kwargs | {LESSON: _order(head, kwargs)}


def _after_head(head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if LESSON not in kwargs:
        return None
    is_tuple = isinstance(output, tuple)
    loss = output[0] if is_tuple else getattr(output, "loss", None)
    if not isinstance(loss, Tensor) or loss.dim():
        return None
    while totals := kwargs[LESSON].totals:
        lesson, total = totals.pop()
        loss = loss + lesson.mean(total - total.detach()).to(loss)  # Only the gradient is added.
        if getattr(output, "label_mask", None) is not None:
            output["log_probs"] = followed_by(output.log_probs, output.label_mask, total)
    if is_tuple:
        return loss, *output[1:]
    output["loss"] = loss
    return output


def _before_decoder(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    course, kwargs = vars(decoder)[_COURSE], dict(kwargs)
    order = kwargs.pop(LESSON, None)
    if course.weight and torch.is_grad_enabled() and (order is not None or decoder.training):
        kwargs |= _begin(decoder, order or _Order(), dict(zip(course.positional, args, strict=False)) | kwargs)
    return args, kwargs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(decoder: nn.Module, order: _Order, call: dict[str, Any]) -> dict[str, Lesson]:
    new = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if new is None:  # The model says so itself.
        return {}
    if (held := cache_in(call)) is not None and held.get_seq_length() != 0:
        raise ValueError(
            "indexer_loss cannot teach the keys that a KV cache holds already: train with none, and generate under "
            "torch.no_grad()"
        )
    if not any(each.requires_grad for indexer in _indexers(decoder) for each in indexer.parameters()):
        raise ValueError(_NOTHING_LEARNS)
    shape, mask, course = new.shape[:2], call.get("attention_mask"), vars(decoder)[_COURSE]
    if has_labels := order.targets is not None and order.targets.shape == shape:
        counted = order.targets != _IGNORED
    else:
        counted = mask != 0 if isinstance(mask, Tensor) and mask.shape == shape else new.new_ones(shape).bool()
    course.latest, course.order = None, order
    return {LESSON: Lesson(counted, counted.sum().clamp(min=1) if order.items is None else order.items, has_labels)}


def _after_decoder(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    return _finish(decoder, kwargs[LESSON], output) if LESSON in kwargs else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _finish(decoder: nn.Module, lesson: Lesson, output: Any) -> Any:
    course, (hidden, total) = vars(decoder)[_COURSE], lesson.finish(output[0])
    total = total / len(_indexers(decoder))
    course.order.totals.append((lesson, course.weight * total))
    course.order, course.latest = None, lesson.mean(total)
    if isinstance(output, tuple):
        return hidden, *output[1:]
    output["last_hidden_state"] = hidden
    return output
