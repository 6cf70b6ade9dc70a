"""Making a function a torch operator, at less cost a call than `torch.library.custom_op` has."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("sparsemesh", "FRAGMENT")


def define_operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *_: None) -> Any:
    """`run` serves every device, and `fake` gives the results' shapes. It has no gradient of its own.

    An operator that only writes to its arguments needs no `fake`.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsemesh::{name}", fake, lib=_library)
    return getattr(torch.ops.sparsemesh, name).default
