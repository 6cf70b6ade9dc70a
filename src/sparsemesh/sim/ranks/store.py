"""The job's key-value store. One that waited in C++ would hold up every rank, and hide a deadlock."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from sparsemesh.sim.engine import Task, running_task


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class Store(dist.Store):
    """Takes no time."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self._tasks, self._values, self._sleepers = tasks, dict[str, bytes](), list[Task]()

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _bytes(value)
        while self._sleepers:
            self._sleepers.pop(0).wake()

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        self.set(key, str(int(self._values.get(key, 0)) + amount))
        return int(self._values[key])

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        if self._values.get(key, b"") == _bytes(expected):
            self.set(key, desired)
        return self._values.get(key, _bytes(expected))

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        task = running_task()
        while task is not None and not self.check(keys):
            self._sleepers.append(task)
            task.block(f"a wait for the store's {keys}", lambda: (other for other in self._tasks if other is not task))

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)
