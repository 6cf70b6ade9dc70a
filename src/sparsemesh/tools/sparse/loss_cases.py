"""Random problems for `indexer_loss`, and its reference on them."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.sparse import reference
from sparsemesh.sparse.backends.torch import attend
from sparsemesh.sparse.loss import passes
from sparsemesh.sparse.loss.menu import LOSS, LossConfig, LossShape
from sparsemesh.sparse.loss.problem import Flow, Student, Teacher
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.cases import Lists
from sparsemesh.tools.sparse.inputs import make_cache
from sparsemesh.tools.sparse.truth import Parts, Truth, parts_of
from sparsemesh.tuning.lookup import Op


class Lesson(NamedTuple):
    """A call, and the gradient of its result."""

    student: Student
    teacher: Teacher
    grad_loss: Tensor


@dataclass(frozen=True)
class LossProblem:
    """Forward and backward of `indexer_loss`, beside a call of `sparse_attention` that has no pages."""

    op: ClassVar[Op[Any, Any]] = LOSS
    lists: Lists
    heads: int
    dim: int = 128

    def __str__(self) -> str:
        return f"{self.lists}, {self.heads} index heads of {self.dim}"

    @property
    def shape(self) -> LossShape:
        """What the operators look up."""
        return LossShape(self.lists.k, self.heads, self.dim, self.dtype.itemsize)

    @property
    def dtype(self) -> torch.dtype:
        """Of all queries and keys."""
        return self.lists.dtype

    def inputs(self, device: torch.device, seed: int = 0) -> Lesson:
        """The indexer's q and keys are eighths, so their products are exact, and no rounding can flip a relu."""
        call, dtype = self.lists.attention(device, seed), self.dtype
        out, lse = call.q.new_empty(*call.q.shape[:3], call.value_dim), call.q.new_empty(call.q.shape[:3]).float()
        if device.type != "meta":
            attend(call, out, lse)
        normal, sizes = sampler(device, dtype, 4 * seed + 3), (*call.q.shape[:2], self.heads)
        rows = self.lists.batch, self.lists.tokens, self.dim
        keys = make_cache(rows, None, self.lists.hard, dtype, device, seed + 99).pages
        q, keys = (each.mul_(8).round_().div_(8) for each in (normal((*sizes, self.dim), 1), keys))
        student = Student(q, keys, normal(sizes, 1).float() * self.heads**-0.5, call.indices, self.dim**-0.5)
        return Lesson(student, Teacher(call.q, call.kv.pages, lse, call.scale), normal(sizes[:2], 1).float())

    def launch(self, inputs: Lesson, config: LossConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set."""
        student, teacher, grad_loss = inputs
        loss, slopes = torch.empty_like(grad_loss), grad_loss.new_empty(student.indices.shape)
        grads = torch.empty_like(student.q), torch.empty_like(student.weights), slopes.new_empty(student.keys.shape)
        passes.forward(student, teacher, loss, slopes, config)
        passes.backward(student, Flow(grad_loss, slopes, *grads), config)
        return {"loss": loss, "dq": grads[0], "dweights": grads[1], "dkeys": grads[2].to(student.keys.dtype)}

    def truth(self, inputs: Lesson) -> Truth:
        """Of all the results."""
        bytes_each = 64 * self.lists.k * (self.lists.dim + self.lists.heads + self.dim + self.heads)
        parts = parts_of(inputs.student.q, bytes_each)
        plain, exact = (_reference(inputs, parts, dtype) for dtype in (self.dtype, torch.float64))
        return Truth(plain, exact)


def _reference(inputs: Lesson, parts: Parts, dtype: torch.dtype) -> Tensors:
    student, teacher, grad_loss = inputs
    wide = torch.promote_types(dtype, torch.float32)
    loss, grad_weights = (torch.empty_like(each, dtype=wide) for each in (grad_loss, student.weights))
    grad_q, grad_keys = torch.empty_like(student.q, dtype=dtype), torch.zeros_like(student.keys, dtype=torch.float64)
    for part in parts:
        (index_q, keys, weights, indices, index_scale), (q, kv, lse, scale) = student.part(*part), teacher.part(*part)
        leaves = [each.detach().requires_grad_() for each in (index_q.to(dtype), keys.to(dtype), weights.to(wide))]
        given = *leaves, q.to(dtype), kv.to(dtype), lse.to(wide), indices
        own = reference.indexer_loss(*given, scale=scale, index_scale=index_scale)
        grad_q[part], for_keys, grad_weights[part] = torch.autograd.grad(own, leaves, grad_loss[part].to(wide))
        loss[part] = own.detach()
        grad_keys[part[0]] += for_keys
    return {"loss": loss, "dq": grad_q, "dweights": grad_weights, "dkeys": grad_keys.to(dtype)}
