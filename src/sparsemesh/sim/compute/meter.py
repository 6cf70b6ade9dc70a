"""Sees every op that a task runs, and charges it to the task's stream and memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from sparsemesh.sim.compute import roofline
from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.compute.roofline import Call, Charge
from sparsemesh.sim.compute.shapes import tensors_in
from sparsemesh.sim.engine import Task
from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.mesh.topology import Device
from sparsemesh.sim.mesh.units import SIZE
from sparsemesh.sim.result import Op
from sparsemesh.sim.source import calling_line

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
_IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd
_SIZED_BY_VALUES = {"bincount", "nonzero", "masked_select", "_unique2", "unique_consecutive"}
_HOST_REFUSED = re.compile(r"you tried to allocate (\d+) bytes")


@contextmanager
def unmetered() -> Iterator[None]:
    """For the simulator's own work on real tensors."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def is_wrapper(kind: type[Tensor]) -> bool:
    """Whether a class of tensors runs its ops by itself, on others that it holds."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not issubclass(kind, FakeTensor)


@cache
def _made_of_others(func: Any) -> torch._C.DispatchKey | None:
    """The kernel of an op that is costed by the ops that it calls."""
    has = func.has_kernel_for_dispatch_key
    if func.namespace == "_c10d_functional":  # The real one, for fake tensors too: it calls the process group.
        return _EXPLICIT if has(_EXPLICIT) else None
    # Autograd takes these apart, so they come here whole only in inference mode.
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _IMPLICIT)
    return _IMPLICIT if is_composite and not has(torch._C.DispatchKey.CPU) and not has(_EXPLICIT) else None


def _is_counted(tensor: Tensor) -> bool:
    is_meta = tensor.fake_device.type == "meta" if isinstance(tensor, FakeTensor) else tensor.is_meta
    return tensor.layout == torch.strided and not is_meta


class Meter(TorchDispatchMode):
    """A subclass may change how an op is run, and what it costs."""

    def __init__(self, task: Task, rank: int, device: Device, memory: Memory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.task, self.rank, self.device, self.memory = task, rank, device, memory

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes seconds."""
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Not `with self`, which sets flags for the whole process that threads would restore out of order."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Compute an op."""
        return func(*args, **kwargs)

    def charge(self, call: Call) -> Charge | None:
        """Cost an op."""
        return roofline.charge(call, self.device)

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.task.check_stop()
        kwargs = kwargs or {}
        if any(is_wrapper(kind) for kind in types):
            return NotImplemented  # A DTensor, say, comes back as ops on its local tensors.
        if func.namespace in ("prim", "profiler") or torch._C._get_dispatch_mode(_FAKE) is not None:
            return func(*args, **kwargs)  # torch is only working out a shape.
        if (kernel := _made_of_others(func)) is not None:
            with self.running():
                return func._op_dk(kernel, *args, **kwargs)
        with torch._C.DisableTorchFunction():  # In backward a function mode would still be on.
            return self._run_and_account(func, args, kwargs)

    def _run_and_account(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, inputs = func.overloadpacket.__name__, tensors_in([args, list(kwargs.values())])
        self.task.spend_host()
        out = self._run_or_explain(name, lambda: self.run(func, args, kwargs, inputs))
        if name == "lift_fresh":  # `torch.tensor` made it without an op.
            inputs = []
        elif func.is_view:
            return out
        inputs, outputs = ([*filter(_is_counted, each)] for each in (inputs, tensors_in(out)))
        call = Call(name, args, kwargs, inputs, outputs, torch.Tag.pointwise in func.tags)
        if call.inputs or call.outputs:
            self._account(call)
        return out

    def _run_or_explain(self, name: str, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except RuntimeError as error:
            if not (refused := _HOST_REFUSED.search(str(error))):
                raise
        self.memory.borrow(int(refused[1]), name)
        raise SimulationError(
            f"this machine cannot hold the {SIZE.show(int(refused[1]))} that {self.task.name} asks for; "
            f"run with values=False, or --shapes-only\n  at {calling_line().quoted}"
        )

    def _account(self, call: Call) -> None:
        self.task.engine.tick()
        given = {id(tensor.untyped_storage()) for tensor in call.inputs}
        is_on_gpu = any(found.is_on_gpu for found in map(self.memory.find, call.inputs) if found)
        for tensor in call.outputs:
            if id(storage := tensor.untyped_storage()) in given:
                self.memory.resize(storage, storage.nbytes())
            else:
                self.memory.add(tensor, call.name).is_on_gpu = is_on_gpu
        if call.name != "lift_fresh" and (charge := self.charge(call)):
            self.memory.borrow(charge.temporary, call.name)
            self.task.wait_for_host()
            stream = self.task.stream
            stream.run(Op(self.rank, call.name, None, charge.bytes, 0, charge.seconds, 0, "compute", stream.name))
            if is_on_gpu and call.name in _SIZED_BY_VALUES:
                self.task.host_waits(stream.tail)
