"""One selection on the GPU: on the Hopper kernel if its config asks for that and it can run, and else on Triton's."""

from torch import Tensor

from sparsemesh.core.backends import hopper_runs
from sparsemesh.core.devices import GPU
from sparsemesh.selection.backends.hopper import passes as hopper
from sparsemesh.selection.backends.triton import passes as triton
from sparsemesh.selection.configs import SelectConfig, SelectShape, bucket_of
from sparsemesh.selection.menu import SELECT, portable_rule
from sparsemesh.selection.problem import Request


def select(request: Request, out: Tensor, config: SelectConfig, gpu: GPU) -> None:
    """Fill every slot of `out`, which is contiguous, with a row of `request.least_width` or more for each of scores."""
    if config.hopper and hopper_runs("selection", gpu):
        hopper.select(request, out, config)
        return
    count = request.scores.shape[2]
    if config.hopper or not config.takes(count, request.k):
        name = portable_rule(SelectShape(request.rows, bucket_of(count), request.k), gpu.sms)
        config = SELECT.menus["portable"][name].config
    triton.select(request, out, config)
