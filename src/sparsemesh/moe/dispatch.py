"""One pass on the GPU: on the Hopper kernels if its config asks for them and they can run it, and else on Triton's."""

from torch import Tensor

from sparsemesh.card import Card
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig
from sparsemesh.moe.hopper import passes as hopper
from sparsemesh.moe.kernels import passes as portable
from sparsemesh.moe.problem import Experts, Gradients, Routing
from sparsemesh.paths import hopper_runs


def takes_hopper(experts: Experts, rows: int, card: Card, backward: bool) -> bool:
    """Whether a pass whose config names the Hopper kernels gets them."""
    return hopper.can_take(experts, rows, backward) and hopper_runs("fused_moe", card)


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, pre: Tensor | None, config: ForwardConfig, card: Card
) -> tuple[Tensor, Routing]:
    """Compute the layer on `x [T, H]`, and fill `pre [T*K, 2I]` if it is given."""
    if config.hopper is not None and takes_hopper(experts, indices.numel(), card, backward=False):
        return hopper.forward(x, indices, weights, experts, pre, config.hopper, card)
    return portable.forward(x, indices, weights, experts, pre, config, card)


def backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, experts: Experts, pre: Tensor, routing: Routing,
    grads: Gradients, config: BackwardConfig, card: Card,
) -> None:  # fmt: skip
    """Fill `grads`. `x` is needed only for the first matrix."""
    if config.hopper is not None and takes_hopper(experts, len(pre), card, backward=True):
        hopper.backward(grad_out, x, weights, experts, pre, routing, grads, config.hopper, card)
    else:
        portable.backward(grad_out, x, weights, experts, pre, routing, grads, config, card)
