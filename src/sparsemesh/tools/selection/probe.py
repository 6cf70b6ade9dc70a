"""Holding one of the selector's configs to the reference on the hard planes, and the fault that shows this can fail."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU, gpu_of
from sparsemesh.selection import reference
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import SELECT
from sparsemesh.selection.problem import Request
from sparsemesh.tools.check.repeats import RedArm
from sparsemesh.tools.check.worker import UnsuitedError
from sparsemesh.tools.selection.planes import HARD_PLANES, plane
from sparsemesh.tuning.lookup import Op

REPEATS = 20
DIFFERS = "differs from the reference"
LOST_WINNER = RedArm("the multi-block path's threshold is moved, so that one winner is lost", DIFFERS)
_UNWRITTEN = -2


@dataclass(frozen=True)
class SelectProbe:
    """Rows of one size. Pools of one token are selected with lengths, and larger ones with a tail."""

    op: ClassVar[Op[Any, Any]] = SELECT
    shape: SelectShape
    pool: int
    dtype: torch.dtype = torch.float32
    red_arm: bool = False

    def __str__(self) -> str:
        rows, count, k = self.shape
        return f"{rows} x {count} {str(self.dtype).removeprefix('torch.')}, k={k} pool={self.pool}"

    def request(self, scores: Tensor) -> Request:
        """One sequence, whose rows end at different places."""
        rows, count, k = self.shape
        if self.pool == 1:
            # Arithmetic on meta tensors would import torch's compiler, which takes seconds.
            return Request(scores[None], k, lengths=(count - 7 * torch.arange(rows)[None]).to(scores.device))
        return Request(scores[None], k, self.pool, first_pos=torch.full((1,), count * self.pool, device=scores.device))

    def trace(self, name: str, gpu: GPU) -> None:
        """Launch the kernels of the named config on meta tensors."""
        from sparsemesh.selection import dispatch

        request = self.request(torch.empty(self.shape[:2], dtype=self.dtype, device="meta"))
        dispatch.select(request, request.new_out(), SELECT.configs[name], gpu)

    def check(self, name: str, device: torch.device) -> str | None:
        """Whether every run on every plane gives the reference's bytes."""
        from triton import OutOfResources

        try:
            return self._compare(name, device)
        except OutOfResources as error:
            if "cluster" not in error.name:
                raise
            # The selector passes such a config over, so that it is never what runs on this GPU.
            blocks = SELECT.configs[name].blocks
            raise UnsuitedError(f"this GPU has no room for a cluster of {blocks} blocks") from None

    def _compare(self, name: str, device: torch.device) -> str | None:
        from sparsemesh.selection import dispatch

        for plane_name in HARD_PLANES:
            request = self.request(plane(plane_name, *self.shape, device).to(self.dtype))
            scores, k, pool, lengths, first_pos = request
            chosen = reference.select_topk(scores, k, lengths=lengths)
            expected, out = reference.expand(chosen, pool, first_pos, request.least_width), request.new_out()
            # The threshold for one winner fewer, in a row as wide as before.
            run = request._replace(k=k - 1) if self.red_arm else request
            # The interpreter runs one program at a time, so it has no races to find.
            for repeat in range(REPEATS if device.type == "cuda" else 1):
                dispatch.select(run, out.fill_(_UNWRITTEN), SELECT.configs[name], gpu_of(device))
                if wrong := int((out != expected).sum()):
                    return f"{DIFFERS}: {wrong} slots on the {plane_name} plane, in run {repeat + 1}"
        return None
