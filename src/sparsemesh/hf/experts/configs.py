"""Giving a model its own config, before a choice is written to it."""

import copy

from torch import nn
from transformers import PreTrainedConfig


def copy_configs(modules: list[nn.Module]) -> None:
    """The choice of experts is kept in the config, which all the models that were built from it share."""
    originals = [(module, vars(module).get("config")) for module in modules]
    copies: dict[int, object] = {}
    for module, config in originals:
        if isinstance(config, PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)
