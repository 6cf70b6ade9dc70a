"""Inductor, held to one rule: backward never makes a choice again that forward has made.

Inductor keeps a fused kernel's values in float32, so a score that backward recomputes may round otherwise than it did
in forward. Where two scores nearly tie, an `argmax` of them would then give one expert the gradient of another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # A failure in the middle of backward would leave no way out.
    "activation_memory_budget": 1.0,  # On a budget of 0, the partitioner saves nothing, whatever it is told.
}


def _tensors(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [each for each in tree_leaves([node.meta.get("val") for node in nodes]) if isinstance(each, Tensor)]


def _is_choice(node: fx.Node) -> bool:
    """Whether it makes indices or a mask out of floats, as top-k, a comparison and our own operator do."""
    reads_floats = any(each.is_floating_point() for each in _tensors(node.all_input_nodes))
    return reads_floats and not all(each.is_floating_point() for each in _tensors([node]))


class KeepChoices(CustomPartitionerFn):  # type: ignore[misc]
    """torch's own partitioner, which is told to save the choices."""

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        """The graphs of forward and of backward."""
        for node in gm.graph.nodes:
            if node.op == "call_function" and node.meta.get("partitioner_tag") != "is_backward" and _is_choice(node):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return min_cut_rematerialization_partition(gm, joint_inputs, **options)

    def uuid(self) -> Any:
        """Its part of the key in Inductor's cache on disk."""
        return get_hash_for_files((__file__,))


def lower(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """A backend for `torch.compile`."""
    from torch._inductor.compile_fx import compile_fx

    with torch._functorch.config.patch(_SETTINGS):
        compiled: Any = compile_fx(graph, inputs, config_patches={"custom_partitioner_fn": KeepChoices()})
    return compiled  # type: ignore[no-any-return]
