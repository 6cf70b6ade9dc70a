"""Forward and backward of the loss, from a backend's steps. With no config they are plain PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.sparse.configs import SCRATCH_BYTES
from sparsemesh.sparse.loss.backends import torch as in_torch
from sparsemesh.sparse.loss.menu import LossConfig
from sparsemesh.sparse.loss.problem import Flow, Student, Teacher
from sparsemesh.sparse.problem import chunks

_BYTES_A_SLOT = 32
"""About what `_compare` holds at once."""


def _step(name: str, config: LossConfig | None) -> Callable[..., Any]:
    if config is None:
        return partial(getattr(in_torch, name))
    from sparsemesh.sparse.loss.backends.triton import steps as in_triton

    return partial(getattr(in_triton, name), config=config)


def _compare(masses: Tensor, scores: Tensor, loss: Tensor, slopes: Tensor) -> None:
    """Fill `loss` with the divergence, and `slopes` with its derivatives by the scores."""
    total = masses.sum(2, keepdim=True)
    is_empty = total == 0
    target = masses.div_(total.masked_fill(is_empty, 1))
    logs = scores.log_softmax(2).masked_fill_(is_empty, -torch.inf)
    loss.copy_(target.log().sub_(logs).mul_(target).masked_fill_(target == 0, 0).sum(2))
    torch.sub(logs.exp_(), target, out=slopes)


def forward(student: Student, teacher: Teacher, loss: Tensor, slopes: Tensor, config: LossConfig | None) -> None:
    """Fill `loss` and `slopes`."""
    for part in chunks(student.q, _BYTES_A_SLOT * slopes.shape[2], SCRATCH_BYTES):
        masses = _step("masses", config)(teacher.part(*part), student.indices[part])
        _compare(masses, _step("scores", config)(student.part(*part)), loss[part], slopes[part])


def backward(student: Student, flow: Flow, config: LossConfig | None) -> None:
    """Fill the three gradients."""
    flow.grad_keys.zero_()
    _step("gradients", config)(student, flow)
