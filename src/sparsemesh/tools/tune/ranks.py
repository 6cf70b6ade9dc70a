"""The processes of one `torchrun` job, which tune in step. Without `torchrun` there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


class Ranks(NamedTuple):
    """This process's place in the job, and on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


@contextmanager
def join() -> Iterator[Ranks]:
    """Join the job that started this process, if one did. Only times and verdicts travel, so gloo serves."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    dist.init_process_group("gloo")
    try:
        local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        yield Ranks(dist.get_rank(), dist.get_world_size(), local_rank, local_size)
    finally:
        dist.destroy_process_group()
