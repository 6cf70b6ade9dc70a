"""One step of a share on the GPU: on the Hopper kernels where `fused_moe` would take them, and else on Triton's."""

from collections.abc import Sequence
from typing import Any

from sparsemesh.core.devices import GPU
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig
from sparsemesh.moe.dispatch import takes_hopper
from sparsemesh.moe.parallel.share import hopper, portable
from sparsemesh.moe.parallel.share.problem import Stint


def run(step: str, operands: Sequence[Any], stint: Stint, gpu: GPU, config: ForwardConfig | BackwardConfig) -> Any:
    """`step` names a function that both paths have: "forward", "backward" or "parameters"."""
    rows = max(len(stint.routing.slot_of_row), len(stint.routing.row_of_slot))
    if config.hopper is not None and takes_hopper(stint.experts, rows, gpu, backward=step != "forward"):
        return getattr(hopper, step)(*operands, stint, config.hopper, gpu)
    return getattr(portable, step)(*operands, stint, config, gpu)
