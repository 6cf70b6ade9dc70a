"""One selection on the GPU: on the Hopper kernel if its config asks for that and it can run, and else on Triton's."""

from torch import Tensor

from sparsemesh.card import INTERPRETER, Card
from sparsemesh.hopper.compiler import why_missing
from sparsemesh.notices import warn_once
from sparsemesh.selection.configs import SelectConfig
from sparsemesh.selection.hopper import plan as hopper
from sparsemesh.selection.kernels import launch as portable
from sparsemesh.selection.request import Request


def _hopper_runs(card: Card) -> bool:
    if card.arch != 90 or card == INTERPRETER:
        return False
    if reason := why_missing():
        warn_once(f"selection takes its portable kernels, which are slower on this card: {reason}")
    return not reason


def select(request: Request, out: Tensor, config: SelectConfig, card: Card) -> None:
    """Fill every slot of `out`, which is contiguous, with a row of `request.least_width` or more for each of scores."""
    if config.cluster and _hopper_runs(card):
        hopper.select(request, out, config)
    else:
        portable.select(request, out, SelectConfig(config.blocks) if config.cluster else config)
