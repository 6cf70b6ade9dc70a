"""Where in autograd the caller is, what an op refuses there, and a backward's end. torch's private names stay here."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

NO_BACKWARD = -1


def running_backward() -> int:
    """A number that each call of `backward` or `grad` has to itself, or `NO_BACKWARD`."""
    return int(torch._C._current_graph_task_id())


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call it before the running backward returns, after the callbacks with which DDP and FSDP2 finish their step."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def nodes_so_far() -> int:
    """How many autograd nodes this thread has made."""
    return int(torch._C._autograd._get_sequence_nr())


def has_saved_tensor_hooks() -> bool:
    """As inside a non-reentrant checkpoint, or where activations are offloaded."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_stop_early() -> bool:
    """Whether this may be a non-reentrant checkpoint's recomputation, which ends as its last tensor is saved."""
    return running_backward() != NO_BACKWARD and has_saved_tensor_hooks()


def running_checkpoint() -> int | None:
    """While a reentrant checkpoint recomputes: `nodes_so_far` as its first forward began.

    Those of torch, Megatron and others have no base class in common. But each runs a forward from the backward of an
    `autograd.Function`, and without the hooks on saved tensors under which a non-reentrant checkpoint does so.
    """
    node: Any = torch._C._current_autograd_node()
    is_hooked = has_saved_tensor_hooks()
    is_reentrant = "Checkpoint" in type(node).__name__ or (isinstance(node, BackwardCFunction) and not is_hooked)
    return node._sequence_nr() + 1 if is_reentrant else None


def outside_recomputation() -> AbstractContextManager[object]:
    """For ops that the first forward did not run, which selective checkpointing would refuse."""
    hidden: AbstractContextManager[object] = _disable_current_modes()
    return hidden


def under_transforms() -> bool:
    """Whether the caller is inside one of torch.func's transforms."""
    return torch._C._are_functorch_transforms_active()


def has_tangent(arguments: Iterable[object]) -> bool:
    """Whether any is a dual tensor of forward-mode AD."""
    return forward_ad._current_level >= 0 and any(
        isinstance(each, torch.Tensor) and each.is_floating_point() and forward_ad.unpack_dual(each).tangent is not None
        for each in arguments
    )


def refuse_transforms(op: str, tensors: Iterable[object]) -> None:
    """For an op that talks to other ranks. Without this, a call that needs no gradient would drop its tangents."""
    if under_transforms():
        raise NotImplementedError(
            f"{op} cannot run under torch.func's vmap, grad or jvp; call it in a loop, and use backward()"
        )
    if has_tangent(tensors):
        raise NotImplementedError(f"{op} has no forward-mode derivative; pass no dual tensors, and use backward()")


def refuse_create_graph(op: str, reference: str | None = None) -> None:
    """For a backward. `once_differentiable` would let a gradient penalty through, with the op's term missing."""
    if torch.is_grad_enabled():
        cure = "" if reference is None else f", or use {reference}"
        raise RuntimeError(f"{op} has no second derivative; drop create_graph=True{cure}")


def check_collective_backward(op: str, grad: torch.Tensor) -> None:
    """Refuse a second derivative or a batch of gradients, which would otherwise raise with messages under way."""
    refuse_create_graph(op)
    if torch.compiler.is_compiling():
        return
    if torch._C._functorch.is_legacy_batchedtensor(grad) or under_transforms():
        raise NotImplementedError(f"{op} takes no batch of gradients, as with is_grads_batched; give one at a time")


def refuse_export(op: str) -> None:
    """Only for code that Dynamo does not trace, since some versions of it always answer that they are exporting."""
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            f"{op} cannot be exported, since it depends on this process's group; use torch.compile, "
            "or export the model as it is on one device"
        )
