"""Making a function a torch operator, at less cost a call than `torch.library.custom_op` has."""

from collections.abc import Callable
from typing import Any

import torch

from sparsemesh.core.autograd_state import has_tangent, under_transforms

_library = torch.library.Library("sparsemesh", "FRAGMENT")
_runs: dict[Any, Callable[..., Any]] = {}
_torch: Any = torch._C
_UNSEEN = frozenset((torch.Tensor, torch.nn.Parameter, torch.dtype, int, type(None)))


def define_operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *_: None) -> Any:
    """`run` serves every device, and `fake` gives the results' shapes. `define_derivative` gives it a gradient.

    An operator that only writes to its arguments needs no `fake`.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsemesh::{name}", fake, lib=_library)
    operator = getattr(torch.ops.sparsemesh, name).default
    _runs[operator] = run
    return operator


def define_step(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *_: None) -> Any:
    """An operator that only dispatch modes and tensor subclasses see. Other calls spare the host the dispatcher.

    It is for code that autograd and compilers do not look into. Its tensors are in no list, and are `materialized`.
    """
    operator = define_operator(schema, run, fake)

    def call(*arguments: Any) -> Any:
        is_seen = _torch._len_torch_dispatch_stack() or not _UNSEEN.issuperset(map(type, arguments))
        return operator(*arguments) if is_seen else run(*arguments)

    return call


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, with its values in memory. The dispatcher would see to a lazy negation, or to lazy zeros."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def kernel_of(operator: object) -> Callable[..., Any] | None:
    """Its `run`, if it is one of ours."""
    return _runs.get(operator)


def define_derivative(operator: Any, op: str, reference: str, record: Callable[..., Any] | None = None) -> None:
    """Give an operator its autograd rule, which then also holds under `vmap` and in an exported graph.

    When an argument needs a gradient, `record(compute, *arguments)` runs in the operator's place. `compute` is the
    operator without this rule, for an `autograd.Function` to call. With no `record`, the results carry no gradient.

    Forward mode and `torch.func.grad` are refused, where torch would take the derivative for zero. The errors name the
    public `op`, and its differentiable `reference`.
    """
    below_autograd: dict[int, Callable[..., Any]] = {}
    cure = f"use {reference}" if record else f"detach its inputs, or use {reference}"

    def rule(keys: Any, *arguments: Any) -> Any:
        if (compute := below_autograd.get(keys.raw_repr())) is None:
            compute = below_autograd[keys.raw_repr()] = _without_autograd(operator, keys)
        if has_tangent(arguments):
            raise NotImplementedError(f"{op} has no forward-mode derivative (torch.func.jvp, dual numbers); {cure}")
        if not (torch.is_grad_enabled() and _torch._any_requires_grad(*arguments)):
            return compute(*arguments)
        if under_transforms():
            raise NotImplementedError(f"{op} has no derivative under torch.func.grad, vjp or jacrev; {cure}")
        if record:
            return record(compute, *arguments)
        with torch.no_grad():
            return compute(*arguments)

    _library.impl(operator, rule, "Autograd", with_keyset=True)


def _without_autograd(operator: Any, keys: Any) -> Callable[..., Any]:
    """Where only the device's kernel is left, call it directly, and save a second trip through the dispatcher."""
    rest = keys & _torch._after_autograd_keyset
    if rest.highestPriorityTypeId() in (_torch.DispatchKey.CPU, _torch.DispatchKey.CUDA):
        return _runs[operator]

    def redispatch(*arguments: Any) -> Any:
        with _torch._AutoDispatchBelowAutograd():
            return operator.redispatch(rest, *arguments)

    return redispatch
