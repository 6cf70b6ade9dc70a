"""What forward saves for backward, under one rule: backward never makes a choice again that forward has made.

Inductor keeps a fused kernel's values in float32, so a score that backward recomputes may round otherwise than it did
in forward. Where two scores nearly tie, an `argmax` of them would then give one expert the gradient of another.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch import partitioners
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from sparsemesh.moe.operators import moe_forward, moe_recompute

_PURE_NAMESPACES = ("aten", "prims", "sparsemesh")
_PURE_ELSEWHERE = ("flex_attention", "triton_kernel_wrapper_functional")
_LONG = 2**16


class CannotRecomputeError(Exception):
    """The layer needs torch's own checkpoint."""


def _tensors(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [each for each in tree_leaves([node.meta.get("val") for node in nodes]) if isinstance(each, Tensor)]


def _forward_nodes(gm: fx.GraphModule) -> list[fx.Node]:
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return [node for node in calls if node.meta.get("partitioner_tag") != "is_backward"]


def _is_choice(node: fx.Node) -> bool:
    """Whether it makes indices or a mask out of floats, as top-k, a comparison and our own operator do."""
    reads_floats = any(each.is_floating_point() for each in _tensors(node.all_input_nodes))
    return reads_floats and not all(each.is_floating_point() for each in _tensors([node]))


def _partition(gm: fx.GraphModule, joint_inputs: Sequence[object], options: dict[str, Any]) -> Any:
    forward, backward = partitioners.min_cut_rematerialization_partition(gm, joint_inputs, **options)
    for node in backward.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default):
        node.meta["should_fallback"] = True  # Inductor's own, from torch 2.13 on, holds for one length only.
    return forward, backward


class KeepChoices(CustomPartitionerFn):  # type: ignore[misc]
    """torch's own partitioner, which is told to save the choices."""

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        """The graphs of forward and of backward."""
        for node in filter(_is_choice, _forward_nodes(gm)):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return _partition(gm, joint_inputs, options)

    def uuid(self) -> Any:
        """Its part of the key in Inductor's cache on disk."""
        return get_hash_for_files((__file__,), type(self).__name__)


def _can_repeat(node: fx.Node) -> bool:
    """Whether a second run gives the same again, but for rounding. Another library's operator may draw numbers."""
    target: Any = node.target
    if target is getitem:
        return _can_repeat(node.all_input_nodes[0])
    if target is moe_forward:  # Its integers come from the indices alone.
        return True
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
        named = dict(zip((each.name for each in target._schema.arguments), node.args, strict=False))
        is_attention = any(each.name == "dropout_p" for each in target._schema.arguments)
        return is_attention and not (named | node.kwargs).get("dropout_p")
    if getattr(target, "namespace", None) not in _PURE_NAMESPACES and target.__name__ not in _PURE_ELSEWHERE:
        return False
    is_dropout = all("inductor_random" in str(each.target) for each in node.all_input_nodes)  # Its seed is saved.
    return is_dropout or not _is_choice(node)


def _bytes_when_long(tensor: Tensor) -> int:
    size: Any = tensor.numel() * tensor.element_size()
    if isinstance(size, int):
        return size
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, _LONG)))


class KeepOnlyChoices(KeepChoices):
    """A checkpoint inside the graphs: backward computes all again from the inputs and the choices.

    Around the graphs, a checkpoint costs the host a second check of the guards, and hooks on every saved tensor.
    """

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        """Raises CannotRecomputeError unless what has to be saved is smaller than the layer's output."""
        nodes = [node for node in _forward_nodes(gm) if _tensors([node])]
        if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in nodes):
            raise CannotRecomputeError
        saved = [node for node in nodes if not _can_repeat(node)]
        size = sum(map(_bytes_when_long, _tensors([node for node in saved if node.target is not getitem])))
        if size >= _bytes_when_long(_tensors(gm.graph.output_node().all_input_nodes)[0]):
            raise CannotRecomputeError
        for node in nodes:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if node in saved else CheckpointPolicy.MUST_RECOMPUTE
        # Only attention without dropout is left of those, and torch would save and restore a generator around it.
        with mock.patch.object(partitioners, "has_recomputable_rng_ops", return_value=False):
            forward, backward = _partition(gm, joint_inputs, options)
        for node in backward.graph.find_nodes(op="call_function", target=moe_forward):
            if not any(user.args[1] == 0 and user.users for user in node.users):
                node.target = moe_recompute
        backward.recompile()
        return forward, backward
