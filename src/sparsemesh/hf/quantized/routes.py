"""Where transformers would take each stored weight. The private names of its renamings and converters stay here."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from sparsemesh.hf.quantized.stored import Stored

_LAYOUTS: dict[tuple[tuple[str, Any], ...], str] = {
    (): "stacked",
    (("Concatenate", 1),): "stacked",
    (("MergeModulelist", 0),): "by expert",
    (("MergeModulelist", 0), ("Concatenate", 1)): "by expert",
}


class Route(NamedTuple):
    """How one of the model's tensors is made."""

    name: str
    """That of the converter's first result."""
    converter: Any
    """None if the tensor is only renamed."""
    weights: dict[str | None, list[Stored]]
    """By the converter's pattern that they match, each in the order of their numbers."""

    @property
    def all_weights(self) -> list[Stored]:
        """Those of every pattern."""
        return [each for part in self.weights.values() for each in part]

    @property
    def parts(self) -> list[list[Stored]]:
        """In the order in which they are concatenated. One that the checkpoint lacks is empty."""
        return [self.weights.get(each, []) for each in (self.converter.source_patterns if self.converter else [None])]

    @property
    def layout(self) -> str | None:
        """Is "by expert", "stacked" or "either way round", unless the converter does something else."""
        steps = self.converter.operations if self.converter else []
        if self.converter and len(self.converter.target_patterns) > 1:
            return None
        if [(type(each), vars(each)) for each in steps] == [(loading.Transpose, vars(loading.Transpose(1, 2, True)))]:
            return "either way round"
        return _LAYOUTS.get(tuple((type(each).__name__, getattr(each, "dim", None)) for each in steps))

    def convert(self, name: str, model: Any, tensors: Mapping[str, Any]) -> Tensor:
        """Run the converter, and give its result of that name."""
        converter = copy.deepcopy(self.converter)
        for pattern, part in self.weights.items():
            for each in part:
                converter.add_tensor(self.name, each.name, pattern, tensors[each.data][...])
        found = converter.convert(self.name, model=model, config=model.config)[name]
        made: Tensor = found[0] if isinstance(found, list) else found
        return made


def conversions_of(model: Any) -> list[Any]:
    """Those that it was loaded with, or else its family's. Saving undoes them."""
    return getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model, add_legacy=False)


def in_stored_form(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, as saving would name and split them."""
    stored: dict[str, Tensor] = loading.revert_weight_conversion(model, state)
    return stored


def find_routes(model: Any, conversions: list[Any], weights: Iterable[Stored], own: set[str]) -> dict[str, Route]:
    """By the model's names, as its loader would go. Weights in `own` are only renamed, and spare ones are left out."""
    conversions, state, prefix = copy.deepcopy(conversions), model.state_dict(), model.base_model_prefix
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    by_pattern: dict[Any, Any] = {pattern: each for each in converters for pattern in each.source_patterns}
    routes: dict[str, Route] = {}
    for weight in sorted(weights, key=lambda each: loading.dot_natural_key(each.name)):
        is_own = weight.name in own
        name, pattern = loading.rename_source_key(weight.name, renamings, [] if is_own else converters, prefix, state)
        if weight.name in state and (is_own or name not in state):
            name, pattern = weight.name, None
        if name not in state:
            continue
        route = routes.setdefault(name, Route(name, by_pattern.get(pattern), {}))
        route.weights.setdefault(pattern, []).append(weight)
        first, *others = route.converter.target_patterns if route.converter else [name]
        routes |= {name.replace(first, each): route for each in others}
    return routes
