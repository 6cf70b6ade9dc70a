"""One pass on the GPU: on the Hopper kernels if its config asks for them and they can run it, and else on Triton's."""

from torch import Tensor

from sparsemesh.core.backends import hopper_runs
from sparsemesh.core.devices import GPU
from sparsemesh.moe.backends.hopper import passes as hopper
from sparsemesh.moe.backends.triton import passes as portable
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig
from sparsemesh.moe.problem import Experts, Gradients, Routing


def takes_hopper(experts: Experts, rows: int, gpu: GPU, backward: bool) -> bool:
    """Whether a pass whose config names the Hopper kernels gets them."""
    return hopper.can_take(experts, rows, backward) and hopper_runs("fused_moe", gpu)


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, pre: Tensor | None, config: ForwardConfig, gpu: GPU
) -> tuple[Tensor, Routing]:
    """Compute the layer on `x [T, H]`, and fill `pre [T*K, 2I]` if it is given."""
    if config.hopper is not None and takes_hopper(experts, indices.numel(), gpu, backward=False):
        return hopper.forward(x, indices, weights, experts, pre, config.hopper, gpu)
    return portable.forward(x, indices, weights, experts, pre, config, gpu)


def backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, experts: Experts, pre: Tensor, routing: Routing,
    grads: Gradients, config: BackwardConfig, gpu: GPU,
) -> None:  # fmt: skip
    """Fill `grads`. `x` is needed only for the first matrix."""
    if config.hopper is not None and takes_hopper(experts, len(pre), gpu, backward=True):
        hopper.backward(grad_out, x, weights, experts, pre, routing, grads, config.hopper, gpu)
    else:
        portable.backward(grad_out, x, weights, experts, pre, routing, grads, config, gpu)
