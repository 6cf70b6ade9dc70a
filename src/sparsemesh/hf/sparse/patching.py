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
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.sparse import families
from sparsemesh.hf.sparse.family import Family

OLDEST_TESTED, NEWEST_TESTED = "5.17.0", "5.27.1"
"""Under any other release of transformers, `patch` first tries itself on a miniature of the model."""
_FAMILY = "_sparsemesh_family"
_STAYS = "keeps transformers' own attention, which is quadratic and can let packed documents meet"


def sparse_decoders(model: nn.Module) -> dict[nn.Module, Family]:
    """The stacks of layers whose attention `patch` switches."""
    modules = list(model.modules())
    with _blaming_the_release():
        found = [_family_named(name) for name in _names_in(modules)]
    decoders = {each: family for family in found for each in modules if isinstance(each, family.decoder)}
    for decoder, family in list(decoders.items()):
        if not family.is_sparse(decoder.config):
            del decoders[decoder]
        elif cause := family.obstacle(decoder.config):
            warn_once(f"{type(decoder).__name__} {_STAYS}, as {cause}")
            del decoders[decoder]
    return decoders


def patch_attention(model: nn.Module) -> bool:
    """Switch sparse attention and the experts beside it, or raise and switch nothing. False if there is none."""
    if not (decoders := sparse_decoders(model)):
        return False
    _check_quantizers(list(model.modules()))
    if transformers.__version__ not in (OLDEST_TESTED, NEWEST_TESTED):
        with _blaming_the_release():
            from sparsemesh.hf.sparse.rehearsal import rehearse

            for decoder, family in decoders.items():
                rehearse(family, decoder.config, _convert)
    _convert(model, decoders)
    return True


def family_of(decoder: nn.Module) -> Family | None:
    """That of a stack of layers which has been patched."""
    return vars(decoder).get(_FAMILY)


def _family_named(name: str) -> Family:
    """Importing a model takes seconds, and fails under a release that lacks it. So each is imported when it is met."""
    family: Family = import_module(f"{families.__name__}.{name}").FAMILY
    return family


def _names_in(modules: list[nn.Module]) -> Iterator[str]:
    kinds = {kind for each in modules for kind in type(each).__mro__}
    packages = {part for kind in kinds for part in kind.__module__.split(".")}
    for name in sorted(packages & families.SINCE.keys()):
        if Version(transformers.__version__).release >= Version(since := families.SINCE[name]).release:
            yield name
        else:
            warn_once(f"{name} {_STAYS}; install transformers>={since}")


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


def _convert(model: nn.Module, decoders: dict[nn.Module, Family]) -> None:
    from sparsemesh.hf.sparse.inputs import before_forward, masks_for_generate
    from sparsemesh.hf.sparse.switching import switch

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
                owner.set_experts_implementation("sparsemesh")
