"""Making one graph serve every batch size and length, and telling when it cannot."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

_FAR = 3 * 2**14
"""A step to another length that keeps the remainders by the usual block sizes."""


class TiedToLengthError(Exception):
    """The layer would be compiled again and again, as the length changes."""


def mark_sizes(arguments: object) -> None:
    """Left to itself, Dynamo compiles for the first batch size and length alone, and again at the second."""
    for each in tree_leaves(arguments):
        if isinstance(each, Tensor) and not isinstance(each, nn.Parameter):
            ends_in_features = each.is_floating_point() and each.dim() == 3
            torch._dynamo.maybe_mark_dynamic(each, list(range(each.dim() - ends_in_features)))


def _is_tied(length: Any, value: int) -> bool:
    if not isinstance(length, torch.SymInt) or (symbol := length.node.expr).is_number:
        return True
    shapes = length.node.shape_env
    guards = [shapes.replace(guard.expr) for guard in shapes.guards]
    equations = [each for each in guards if each.is_Equality and each.free_symbols == {symbol}]
    return not all(each.subs(symbol, value + _FAR) for each in equations)


def check_any_length(graph: fx.GraphModule, inputs: list[Any], tokens: tuple[int, ...], cause: str) -> None:
    """Raise if the graph holds only near the length of its first input of `[*tokens, ...]`.

    Dynamo unrolls a loop over chunks, as linear attention has without its kernels, and guards on their number.
    """
    for node, each in zip(graph.graph.nodes, inputs, strict=False):
        if type(each) is Tensor and each.dim() >= 3 and each.shape[:2] == tokens and tokens[1] > 1:
            if _is_tied(node.meta["example_value"].shape[1], tokens[1]):
                raise TiedToLengthError(f"{cause}, so each length would need a graph of its own")
            return
