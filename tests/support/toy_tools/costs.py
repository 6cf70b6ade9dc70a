import torch

from sparsemesh.sim.compute.roofline import Charge


@torch.library.custom_op("toys::toy", mutates_args=())
def toy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def _charge(call, context):
    """A second for each token that the rank is assumed to send to the first of two experts."""
    return Charge(float((context.draw(len(call.args[0]), 2, 1) == 0).sum()), 0)


CHARGES = {"toy": _charge}
