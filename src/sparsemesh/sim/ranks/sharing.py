"""Tensors that several ranks reach, as they do a model that was built outside `fn`.

Real processes would each have a copy. Threads have one between them, which is the same only while none changes it.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage

from sparsemesh.sim.compute.extents import Extent
from sparsemesh.sim.compute.memory import Memory
from sparsemesh.sim.engine import Task, running_task
from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.source import Line, calling_line


@dataclass
class _Shared:
    """A storage that some rank has used, and did not make."""

    watcher: "weakref.ref[UntypedStorage]"
    maker: Task | None
    writes: dict[tuple[Task, Extent], Line] = field(default_factory=dict)


class Sharing(ExitStack):
    """Ends the run where a rank would see what another did to a tensor. Leaving it takes its hooks off."""

    def __init__(self, memories: dict[Task, Memory]) -> None:
        super().__init__()
        self._memories = memories
        self._shared: dict[int, _Shared] = {}
        self._trainers: dict[int, tuple[Task, Line] | None] = {}
        """For each parameter from outside, the rank that has given it a gradient."""
        self._originals: dict[int, Tensor] = {}

    def check(self, task: Task, used: Sequence[Tensor], written: Callable[[], list[Tensor]]) -> None:
        """Before an op or a collective. `written` gives those of the tensors that it changes."""
        memory = self._memories[task]
        for tensor in used:
            if tensor.layout != torch.strided:
                continue
            storage = tensor.untyped_storage()
            if (shared := self._shared.get(id(storage))) is None and memory.counts(storage):
                continue
            if not tensor.numel() or tensor.is_meta or storage.is_shared():  # Processes share such memory too.
                continue
            shared = shared or self._share(storage)
            if tensor.requires_grad and tensor.is_leaf:
                self._watch(task, tensor, shared)
            extent = Extent.of(tensor)
            for (writer, changed), line in shared.writes.items():
                if writer is not task and changed.overlaps(extent):
                    _refuse(task, f"uses a tensor that {writer.name} has changed", line)
            if any(tensor is each for each in written()):
                shared.writes[task, extent] = calling_line()

    def rebind(self, task: Task, tensor: Tensor, value: Tensor) -> None:
        """Before `value` becomes a tensor's data or gradient. Others would reach it through that tensor."""
        if tensor.layout != torch.strided or value.layout != torch.strided:
            return
        old, new = tensor.untyped_storage(), value.untyped_storage()
        is_own = self._memories[task].counts(old) and id(old) not in self._shared and id(tensor) not in self._trainers
        if not is_own and (old is not new or Extent.of(tensor) != Extent.of(value)):
            (self._shared.get(id(new)) or self._share(new)).writes[task, Extent.of(value)] = calling_line()

    def replace(self, old: Tensor, new: Tensor) -> None:
        """On shapes alone, moving a module makes new parameters. To train those is to train the old ones."""
        if new is not old and id(old) in self._trainers and new.requires_grad:
            self._originals[id(new)] = old
            self._hook(new)

    def train(self, parameter: Tensor) -> None:
        """The running rank gives it a gradient, or is about to."""
        parameter = self._originals.get(id(parameter), parameter)
        if (task := running_task()) is not None and id(parameter) in self._trainers:
            trainer, line = self._trainers[id(parameter)] or (task, calling_line())
            self._trainers[id(parameter)] = trainer, line
            if trainer is not task:
                _refuse(task, f"trains a parameter that {trainer.name} trains too", line)

    def _share(self, storage: UntypedStorage) -> _Shared:
        maker = next((task for task, memory in self._memories.items() if memory.counts(storage)), None)
        self._shared[id(storage)] = _Shared(weakref.ref(storage, partial(self._shared.pop, id(storage))), maker)
        return self._shared[id(storage)]

    def _watch(self, task: Task, parameter: Tensor, shared: _Shared) -> None:
        if shared.maker not in (None, task):
            assert shared.maker is not None
            made = self._memories[shared.maker].find(parameter)
            assert made is not None
            _refuse(task, f"uses a parameter that {shared.maker.name} has made or moved", made.line)
        if shared.maker is None and id(parameter) not in self._trainers:
            self._trainers[id(parameter)] = None
            self._hook(parameter)

    def _hook(self, parameter: Tensor) -> None:
        hook = parameter.register_post_accumulate_grad_hook(self.train)
        self.callback(lambda _: hook.remove(), parameter)  # While it is held, no other tensor gets its id.


def _refuse(task: Task, what: str, other: Line) -> NoReturn:
    task.fail(
        SimulationError(
            f"{task.name} {what}, where real processes would each have their own\n  at {calling_line().quoted}\n"
            f"  after {other.quoted}\n  Build it inside the function that is simulated, or copy.deepcopy it there."
        )
    )
