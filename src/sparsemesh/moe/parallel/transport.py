"""What the two transports have in common: each is dispatch and combine around the same passes."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import check_collective_backward, refuse_transforms
from sparsemesh.moe.api import config_numbers, flattened, shaped_like
from sparsemesh.moe.autograd import Passes, find_needed, record
from sparsemesh.moe.configs import MoEConfig
from sparsemesh.moe.problem import Call
from sparsemesh.moe.weights import Experts


class Transport(Passes, ABC):
    """A way to take tokens to their experts and back."""

    @abstractmethod
    def refuse(self, device: torch.device) -> None:
        """Tell the other ranks that this one will raise instead of making the call."""

    def check_backward(self, grad_out: Tensor) -> None:
        """Before any message is under way."""
        check_collective_backward("ExpertParallel", grad_out)


def apply(
    transport: Transport, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor],
    config: MoEConfig | None, dtype: torch.dtype, divisor: int = 1,
) -> Tensor:  # fmt: skip
    """Run the layer on checked inputs, computing in `dtype`."""
    refuse_transforms("ExpertParallel", (x, weights, *experts.tensors))
    call = Call(*config_numbers(config), dtype, x.dtype, weights.dtype, find_needed(x, weights, experts), divisor)
    if call.trains:
        return shaped_like(x, record(transport, *flattened(x, indices, weights), experts, call))
    with torch.no_grad():
        out, _, _ = transport.forward(*flattened(x, indices, weights), experts, call)
    return shaped_like(x, out)
