"""The model under test. Its weights exist once, and every variant is a tree of modules of its own over them."""

import copy
from functools import cached_property, partial
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from sparsemesh.hf.experts.forward import NAME
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.moe.model.settings import Factors, Settings, Variant
from sparsemesh.tools.moe.quantized.weights import random_weight
from sparsemesh.trial.adapter import draw_b, with_adapter
from sparsemesh.trial.models import causal_skeleton, config_of, empty_model, is_built_in, load_model, outline
from sparsemesh.trial.packed import fill_packed, stored_format
from sparsemesh.trial.recipe import checkpoint_layers, compiled


def _fewer_layers(name: str, layers: int | None) -> dict[str, Any]:
    """The change to a built-in model's config that `--layers` asks for."""
    most = config_of(name).get_text_config().num_hidden_layers
    if layers and not is_built_in(name):
        raise ValueError(f"--layers is for the built-in models, and {name!r} is not one; leave it out")
    if layers and layers > most:
        raise ValueError(f"--layers must be at most {most} for {name}, got {layers}")
    return {"num_hidden_layers": layers} if layers else {}


def twin(module: Any) -> Any:
    """A copy that shares the parameters and buffers. Its config, hooks and classes can change by themselves."""
    return copy.deepcopy(module, {id(each): each for each in chain(module.parameters(), module.buffers())})


class Subject:
    """Each part is made when a job first asks for it. Raises ValueError for a model that will not do."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device, name = settings, device, settings.model
        shell = causal_skeleton(name) if settings.format else outline(name)
        if not settings.format and stored_format(shell.config):
            raise ValueError(f"--model: {name!r} is quantized; give --format and --lora, or run `sparsemesh trial`")
        self._changes = _fewer_layers(name, settings.layers)

    @cached_property
    def base(self) -> Any:
        """In bfloat16, without an adapter. It is on transformers' default experts, unless they are quantized."""
        name, format, device = self.settings.model, self.settings.format, self.device
        if format:
            shell, seeds = (
                empty_model(config_of(name, **self._changes), torch.bfloat16, self.settings.attention),
                count(),
            )
            model = fill_packed(shell, device, lambda shape: random_weight(shape, format, device, next(seeds)))
        else:
            model = load_model(name, device, torch.bfloat16, None, **self._changes)
        if format or (is_built_in(name) and self.settings.rank):
            # Beside small embeddings, attention makes all tokens alike, and so their experts.
            torch.nn.init.normal_(model.get_input_embeddings().weight)
        return model

    @cached_property
    def learner(self) -> Any:
        """The same with the adapter and gradient checkpointing, if there is a rank."""
        if not self.settings.rank:
            return self.base
        checkpoint_layers(model := twin(self.base))
        draw_b(model := with_adapter(model, self.settings.rank, self.settings.factors == Factors.float32))
        return model.train()

    @property
    def config(self) -> Any:
        """The text model's."""
        return self.base.config.get_text_config()

    def variant(self, variant: Variant, *, learning: bool) -> Any:
        """A new model. One that is not `learning` has no adapter, and is in evaluation mode."""
        model = twin(self.learner if learning else self.base).train(learning)
        if variant.is_compiled:
            return compiled(model, variant.is_ours)
        if variant.is_ours:
            model.set_experts_implementation(NAME)
        return model

    def tokens(self, rows: int, length: int) -> Tensor:
        """Random ones on the device, the same every time."""
        draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))
        return draw(self.config.vocab_size, (rows, length)).to(self.device)

    def shape(self, **sizes: Any) -> Record:
        """A row's, with what all jobs share."""
        about = {"layers": self.config.num_hidden_layers, "stock": self.config._experts_implementation}
        return {"model": self.settings.model, **about, "rank": self.settings.rank, **sizes}
