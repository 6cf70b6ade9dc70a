"""Two shallow models that stand for a deep one, whose layers repeat."""

import copy
from typing import Any, NamedTuple

import torch

from sparsemesh.hf.parallel.sharding import decoder_layers
from sparsemesh.trial.models import head_for

LEAST_LAYERS = 4
"""FSDP2 overlaps a layer with both its neighbours, so the two layers at either end are not like the rest."""


class Depths(NamedTuple):
    """A figure of the whole model is `weights[0]` times that of `configs[0]`, plus the same for any other."""

    configs: list[Any]
    weights: list[int]

    @classmethod
    def whole(cls, config: Any) -> "Depths":
        """No shortcut."""
        return cls([config], [1])


def _by_layer(config: Any) -> dict[str, Any]:
    """Its lists that have an entry for each layer."""
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list | tuple)}
    return {name: value for name, value in lists.items() if len(value) == config.num_hidden_layers}


def _kinds(model: Any) -> list[object]:
    lists = _by_layer(model.config.get_text_config()).values()
    return [
        ([(name, each.shape) for name, each in layer.named_parameters()], [each[at : at + 1] for each in lists])
        for at, layer in enumerate(decoder_layers(model))
    ]


def _cut(config: Any, layers: int) -> Any:
    short = copy.deepcopy(config)
    text = short.get_text_config()
    vars(text).update({name: value[:layers] for name, value in _by_layer(text).items()})
    text.num_hidden_layers = layers
    return short


def depths_of(model: Any) -> Depths:
    """For a skeleton. The deeper model has one more period of layers, and so gives what each further period adds."""
    kinds = _kinds(model)
    count = len(kinds)
    pairs = (
        (few, few + period)
        for period in range(1, count)
        for few in range(count % period, count // 2, period)
        if (start := few - max(period, LEAST_LAYERS)) >= 0 and kinds[start:-period] == kinds[start + period :]
    )
    few, more = min(pairs, key=sum, default=(count, count))
    if few + more >= count:
        return Depths.whole(model.config)
    configs = [_cut(model.config, layers) for layers in (few, more)]
    with torch.device("meta"):
        if _kinds(head_for(model.config).from_config(copy.deepcopy(configs[1]))) != kinds[:more]:
            return Depths.whole(model.config)
    periods = (count - few) // (more - few)
    return Depths(configs, [1 - periods, periods])
