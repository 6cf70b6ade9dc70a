"""Keeping the ring's entry points out of compiled and transformed code."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import refuse_export, refuse_transforms

Arguments = ParamSpec("Arguments")


def eagerly(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """A schedule is no graph. As a decorator, `torch.compiler.disable` would import the compiler for everyone."""

    def checked(*args: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        refuse_export(function.__qualname__)
        refuse_transforms(function.__qualname__, (*args, *options.values()))
        return function(*args, **options)

    @wraps(function)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        eager: Callable[Arguments, Tensor] = checked
        if torch.compiler.is_compiling():
            eager = torch.compiler.disable(checked)
        return eager(*args, **options)

    return run
