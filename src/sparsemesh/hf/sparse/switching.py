"""Giving a model's attention layers and indexers our classes."""

from typing import Any

from torch import nn

from sparsemesh.hf.sparse.absorbing import check_absorbable
from sparsemesh.hf.sparse.families import stock_class
from sparsemesh.hf.sparse.family import Family
from sparsemesh.hf.sparse.freezing import freeze
from sparsemesh.hf.sparse.indexer import Indexer
from sparsemesh.hf.sparse.wrappers import has_other_forward, rebind


def switch(root: nn.Module, *families: Family) -> None:
    """Switch all the modules in `root` that these families have a class for, or raise and switch none."""
    ours = {stock_class(kind): kind for family in families for kind in family.layers}
    stock, switched = tuple(ours), tuple(ours.values())
    found: dict[str, Any] = {
        name: each for name, each in root.named_modules() if isinstance(each, stock) and not isinstance(each, switched)
    }
    for name, module in found.items():
        if type(module) not in ours or has_other_forward(module):
            raise ValueError(
                f"{name} is a customised {type(module).__name__}, whose changes would be lost: "
                "patch the model before wrapping or sharding it"
            )
        if hasattr(module, "kv_b_proj"):
            check_absorbable(module.kv_b_proj, is_running=False)
    for name, module in found.items():
        module.__class__ = ours[type(module)]
        rebind(module)
        if isinstance(module, Indexer):
            freeze(root.get_submodule(name.removesuffix(".original_module")))  # With `modules_to_save`'s wrapper.
