"""The training step: of both runs of a trial, on one device or on a mesh, and of `simulate plan`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sparsemesh import hf
from sparsemesh.hf.parallel.router_loss import has_router_loss
from sparsemesh.trial.split import Split

MAX_NORM = 1.0


def in_one_dtype(model: Any, dtype: torch.dtype) -> Any:
    """Some models keep a few trained parameters in float32, which FSDP2 does not allow. Buffers stay as they are."""
    for name, parameter in list(model.named_parameters()):
        if parameter.requires_grad and parameter.dtype != dtype:
            owner, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(owner), own_name, torch.nn.Parameter(parameter.to(dtype)))
    return model


def make_optimizer(model: Any, name: str, learning_rate: float) -> torch.optim.Optimizer:
    """AdamW or Adafactor."""
    learning = [each for each in model.parameters() if each.requires_grad]
    if name == "Adafactor":
        return torch.optim.Adafactor(learning, learning_rate, foreach=False)
    return torch.optim.AdamW(learning, learning_rate, betas=(0.9, 0.95), fused=True)


class Learner:
    """A model with its optimizer. With a mesh, `spread` has been applied, and all ranks make the same calls."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, mesh: DeviceMesh | None = None) -> None:
        self.model, self.optimizer, self._mesh = model, optimizer, mesh
        self._split = Split(**dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True))) if mesh else Split()
        self._options = {"use_cache": False} | ({"output_router_logits": True} if has_router_loss(model) else {})

    def backward(self, sequences: Tensor, passes: int = 1) -> Tensor:
        """Add the gradients of a batch, which is the same on all ranks. Returns this rank's term of the mean loss.

        With several `passes`, each takes a part of this rank's sequences.
        """
        own = sequences.chunk(self._split.readers)[self._split.reader(dist.get_rank())] if self._mesh else sequences
        losses = []
        for tokens in own.chunk(passes):
            batch = {"input_ids": tokens, "labels": tokens, **self._options}
            loss = self.model(**(hf.shard_batch(batch, self._mesh) if self._split.cp > 1 else batch)).loss / passes
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def update(self) -> None:
        """Clip the gradients, apply them, and let them go."""
        if self._mesh:
            hf.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
