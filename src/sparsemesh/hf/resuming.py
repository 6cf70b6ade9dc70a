"""`load_state_dict` of what `save_pretrained` wrote, which is how `Trainer` resumes and loads its best model.

A checkpoint has other names than its model, and one tensor for each expert. Left to itself, `load_state_dict` skips
those, and training goes on from their untrained weights.
"""

import inspect
import traceback
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from sparsemesh.core.fp8 import E4M3
from sparsemesh.hf.experts.forward import asks
from sparsemesh.hf.experts.packed import SCALES, packings
from sparsemesh.hf.quantized.routes import Route, conversions_of, find_routes, in_stored_form
from sparsemesh.hf.quantized.stored import Stored
from sparsemesh.hf.sparse.patching import family_of

_UNREADABLE = "deepseek_v4"
"""`Trainer` reads a checkpoint's config as a plain PreTrainedConfig, which refuses this family's kinds of layer."""


def watch_resuming() -> None:
    """Wrap both steps. A model passes through, unless it asks for our experts or is patched."""
    models: Any = PreTrainedModel
    configs: Any = PreTrainedConfig
    load, read = models.load_state_dict, configs.from_json_file.__func__

    @wraps(load)
    def load_state_dict(model: Any, *arguments: Any, **named: Any) -> Any:
        if not _is_ours(model):
            return load(model, *arguments, **named)
        with model.register_load_state_dict_pre_hook(_convert):  # After the hook that decodes quantized weights.
            return load(model, *arguments, **named)

    @wraps(read)
    def from_json_file(kind: type, json_file: Any) -> Any:
        if kind is PreTrainedConfig and (model := _being_resumed()) is not None and _is_ours(model):
            kinds = {each.config.model_type for each in model.modules() if isinstance(each, PreTrainedModel)}
            kind = CONFIG_MAPPING[_UNREADABLE] if _UNREADABLE in kinds else kind
        return read(kind, json_file)

    models.load_state_dict, configs.from_json_file = load_state_dict, classmethod(from_json_file)


def _is_ours(model: nn.Module) -> bool:
    return any(asks(each) or family_of(each) for each in model.modules())


def _being_resumed() -> nn.Module | None:
    """The model whose checkpoint `Trainer` is loading further up the stack.

    Wrapping its method would take importing it, which costs seconds and brings in PEFT and datasets.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "Trainer._load_from_checkpoint":
            return frame.f_locals.get("model")
    return None


@torch.no_grad()
def _convert(model: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    own = model.state_dict()
    if not (foreign := state.keys() - own.keys()):
        return
    routes, used = _routes(model, own), set[str]()
    _refuse_codes(state, own, routes)
    for name, route in routes.items():
        keys = {each.data for each in route.all_weights}
        if name in state or foreign.isdisjoint(keys):
            continue
        parts = {key: state[key] for key in keys & foreign}
        if len(parts) < len(keys):  # The others lie in another file of the checkpoint, and stay as the model has them.
            made = {each: own[each].cpu() for each in routes if routes[each] is route}
            parts = in_stored_form(model, made) | {key: each.cpu() for key, each in parts.items()}
        state[name] = parts[keys.pop()] if route.converter is None else route.convert(name, model, parts)
        used |= parts.keys() & foreign
    for key in used:
        del state[key]


def _refuse_codes(state: dict[str, Tensor], own: dict[str, Tensor], routes: dict[str, Route]) -> None:
    """Loading would cast FP8 codes to the weight's dtype, and leave their scales out."""
    codes = {key for key, each in state.items() if getattr(each, "dtype", None) == E4M3}
    for name, weight in own.items() if codes else ():
        keys = {name, *(each.data for each in routes[name].all_weights)} if name in routes else {name}
        if not codes.isdisjoint(keys) and weight.is_floating_point() and weight.dtype != E4M3:
            raise ValueError(
                f"state_dict has {min(codes & keys)} in FP8, and the model holds it in {weight.dtype} and has no place "
                'for its scales; first load the model from that checkpoint, with experts_implementation="sparsemesh"'
            )


def _routes(model: nn.Module, own: dict[str, Tensor]) -> dict[str, Route]:
    """From all the names that saving would write, since some renamings depend on which others there are."""
    modules = model.named_modules()
    packed = {f"{path}.{name}{end}" for path, each in modules for name in packings(each) for end in ("", SCALES)}
    shapes = {name: torch.empty(each.shape, device="meta") for name, each in own.items() if name not in packed}
    stored = [Stored(key, key) for key in in_stored_form(model, shapes)]
    return find_routes(model, conversions_of(model), stored, set())
