"""What became of LoRA's factors that were made on the meta device, so that `load` knows which it may draw.

Values that are loaded onto that device vanish, and PEFT's layer then looks like a new one. `to_empty` gives factors
that look like loaded ones. So we note both as they happen. Only layers with factors on the meta device are touched.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

_WATCHED, _STATE = "_sparsemesh_watched", "_sparsemesh_values"
_NEVER_GIVEN, _LOST, _GIVEN = "never given", "lost", "given"


def _factors(layer: nn.Module | None) -> Iterator[tuple[str, str, Any]]:
    """Each factor's side and adapter, and its module. A module that is not one of LoRA's layers has none."""
    for side in ("lora_A", "lora_B"):
        if isinstance(adapters := getattr(layer, "_modules", {}).get(side), nn.ModuleDict):
            yield from ((side, name, each) for name, each in adapters.items() if isinstance(each, nn.Linear))


def watch_if_empty(layer: Any) -> bool:
    """Watch a module that is being registered if it has such factors, and say whether it has."""
    empty = [linear for _, _, linear in _factors(layer) if linear.weight.is_meta]
    if empty and _WATCHED not in vars(layer):
        vars(layer)[_WATCHED] = True
        layer.register_load_state_dict_pre_hook(_before_loading)
        for linear in empty:
            vars(linear)[_STATE] = _NEVER_GIVEN
    return bool(empty)


def _before_loading(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    for side, name, linear in _factors(layer):
        if (given := state.get(f"{prefix}{side}.{name}.weight")) is not None and not given.is_meta:
            is_kept = not linear.weight.is_meta or metadata.get("assign_to_params_buffers")
            vars(linear)[_STATE] = _GIVEN if is_kept else _LOST


def note_loaded(model: nn.Module, adapter: str | None = None) -> None:
    """Something other than `load_state_dict` has written to one adapter, or to all."""
    for layer in (each for each in model.modules() if _WATCHED in vars(each)):
        for _, name, linear in _factors(layer):
            if adapter in (None, name):
                vars(linear)[_STATE] = _LOST if linear.weight.is_meta else _GIVEN


def check_values(layer: nn.Module) -> None:
    """Raise ValueError unless each factor holds its values, or is on the meta device and never had any."""
    for _, name, linear in _factors(layer):
        state, is_meta = vars(linear).get(_STATE), linear.weight.is_meta
        if state == _LOST or (is_meta and state == _GIVEN):
            raise ValueError(
                f"model's adapter {name!r} lost its values on the meta device; call load first, then load the adapter"
            )
        if is_meta and _WATCHED not in vars(layer):
            raise ValueError(
                f"model's adapter {name!r} may have lost its values on the meta device; call load before you add it, "
                "or if it is new, import sparsemesh.hf before you add it to a model that is on that device"
            )
        if not is_meta and state == _NEVER_GIVEN:
            raise ValueError(
                f"model's adapter {name!r} left the meta device without values; leave to_empty out, since load "
                "allocates the model and draws the factors"
            )
