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


def check_any_length(graph: fx.GraphModule, inputs: list[Any], hidden: Any) -> None:
    """Raise if the graph holds only near the length of `hidden [batch, length, ...]`, which is among its inputs.

    Dynamo unrolls a loop over chunks, as linear attention has without its kernels, and guards on their number.
    """
    nodes = [node for node, each in zip(graph.graph.nodes, inputs, strict=False) if each is hidden]
    if not nodes or hidden.dim() < 3 or hidden.shape[1] < 2:
        return
    length = nodes[0].meta["example_value"].shape[1]
    if isinstance(length, torch.SymInt) and (symbol := length.node.expr).is_symbol:
        shapes = length.node.shape_env
        guards = [shapes.replace(guard.expr) for guard in shapes.guards]
        equations = [each for each in guards if each.is_Equality and each.free_symbols == {symbol}]
        if all(each.subs(symbol, hidden.shape[1] + _FAR) for each in equations):
            return
    raise TiedToLengthError("its code loops over the tokens, so each length would need a graph of its own")
