"""Switching a model with sparse attention, in place, to our attention and experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import transformers
from packaging.version import Version
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from sparsemesh.core.extras import EXTRAS
from sparsemesh.core.notices import warn_once
from sparsemesh.hf.experts.configs import copy_configs
from sparsemesh.hf.experts.forward import NAME, experts_of
from sparsemesh.hf.sparse import families
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.indexer import TokenIndexer
from sparsemesh.hf.sparse.inputs import before_forward, masks_for_generate
from sparsemesh.hf.sparse.packing import refuse_documents
from sparsemesh.hf.sparse.rehearsal import rehearse
from sparsemesh.hf.sparse.switching import switch

OLDEST_TESTED, NEWEST_TESTED = "5.17.0", "5.27.1"
"""Under any other release of transformers, `patch` first tries itself on a miniature of the model."""
_FAMILY = "_sparsemesh_family"
_GUARDED = "_sparsemesh_guarded"
_STAYS = "keeps transformers' own attention, which is quadratic and takes no packed documents"


def survey(model: nn.Module) -> tuple[dict[nn.Module, Family], dict[nn.Module, str]]:
    """The stacks of layers whose sparse attention `patch` switches, and those where it cannot, each with the reason."""
    modules, decoders, kept = list(model.modules()), dict[nn.Module, Family](), dict[nn.Module, str]()
    for name in sorted({name for each in modules for name in families.families_of(each)}):
        if Version(transformers.__version__).release < Version(since := families.SINCE[name]).release:
            stacks = (
                each for each in modules if name in families.families_of(each) and "embed_tokens" in each._modules
            )
            kept |= dict.fromkeys(stacks, f"{name} {_STAYS}; install transformers>={since}")
            continue
        with _blaming_the_release():
            family = _family_named(name)
        for decoder in (each for each in modules if isinstance(each, family.decoder) and family.is_sparse(each.config)):
            if cause := family.obstacle(decoder.config):
                kept[decoder] = f"{type(decoder).__name__} {_STAYS}, as {cause}"
            else:
                decoders[decoder] = family
    return decoders, kept


def patch_attention(model: nn.Module, decoders: dict[nn.Module, Family], kept: dict[nn.Module, str]) -> bool:
    """Switch sparse attention and the experts beside it, or raise and switch nothing. False if there is none."""
    for decoder, sentence in kept.items():
        warn_once(sentence)
        if experts_of(decoder) and _GUARDED not in vars(decoder):  # Without experts, `patch` refuses the model.
            refusal = partial(refuse_documents, f"give each document its own row: {sentence}")
            decoder.register_forward_pre_hook(refusal, with_kwargs=True)
            vars(decoder)[_GUARDED] = True
    if not decoders:
        return False
    _check_quantizers(list(model.modules()))
    if transformers.__version__ not in (OLDEST_TESTED, NEWEST_TESTED):
        with _blaming_the_release():
            for decoder, family in decoders.items():
                rehearse(family, decoder.config, convert)
    convert(model, decoders)
    return True


def check_fp8_index(model: nn.Module, decoders: dict[nn.Module, Family]) -> None:
    """Refuse a model unless all its sparse attention can keep the indexer's keys in FP8."""
    if not decoders:
        raise ValueError(
            f"fp8_index=True needs sparse attention that patch switches, and {type(model).__name__} has none: "
            "leave fp8_index out"
        )
    for decoder, family in decoders.items():
        if not any(issubclass(kind, TokenIndexer) for kind in family.layers):
            raise ValueError(
                "fp8_index=True needs indexers that choose single tokens, as DeepSeek-V3.2's do, and those of "
                f"{type(decoder).__name__} choose pools or blocks: leave fp8_index out"
            )


def set_fp8_index(model: nn.Module, in_fp8: bool) -> None:
    """Tell each of a patched model's indexers that can follow it."""
    for indexer in (each for each in model.modules() if isinstance(each, TokenIndexer)):
        indexer.in_fp8 = in_fp8


def family_of(decoder: nn.Module) -> Family | None:
    """That of a stack of layers which has been patched."""
    return vars(decoder).get(_FAMILY)


def _family_named(name: str) -> Family:
    """Importing a model takes seconds, and fails under a release that lacks it. So each is imported when it is met."""
    family: Family = import_module(f"{families.__name__}.{name}").FAMILY
    return family


def _check_quantizers(modules: list[Any]) -> None:
    for module in modules:
        if getattr(module, "hf_quantizer", None) and getattr(module, "is_quantized", False):
            method = getattr(module.quantization_method, "value", module.quantization_method)
            if method != "bitsandbytes":
                raise ValueError(
                    f"patch cannot run attention that transformers has quantized with {method}: give from_pretrained "
                    'experts_implementation="sparsemesh", which keeps only the experts packed'
                )


@contextmanager
def _blaming_the_release() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ImportError(
            f"patch does not work under transformers {transformers.__version__} ({type(error).__name__}: {error}); "
            f"run `pip install --upgrade '{EXTRAS['hf']},<={NEWEST_TESTED}'`"
        ) from error


def convert(model: nn.Module, decoders: dict[nn.Module, Family]) -> None:
    """The switch itself, with none of `patch_attention`'s checks."""
    modules = list(model.modules())
    switch(model, *decoders.values())
    fresh = {each: family for each, family in decoders.items() if family_of(each) is None}
    if fresh:
        copy_configs(modules)
    for decoder, family in fresh.items():
        decoder.register_forward_pre_hook(partial(before_forward, family, family.positional()), with_kwargs=True)
        vars(decoder)[_FAMILY] = family
    for owner in (each for each in modules if isinstance(each, PreTrainedModel)):
        if own := next((decoders[each] for each in owner.modules() if each in decoders), None):
            if isinstance(owner, GenerationMixin):
                vars(owner)["create_masks_for_generate"] = partial(masks_for_generate, own)
            if experts_of(owner):
                owner.set_experts_implementation(NAME)
