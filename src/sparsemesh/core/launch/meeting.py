"""Where a job's ranks find each other: the store on which their process group is made."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist


class AtHost(NamedTuple):
    """torchrun's store, and the prefix of this run's keys in it."""

    host: str
    port: int
    prefix: str

    def store(self, timeout: timedelta) -> dist.Store:
        """Connect."""
        return dist.PrefixStore(f"{self.prefix}/group", dist.TCPStore(self.host, self.port, timeout=timeout))


class InFile(NamedTuple):
    """A store for the ranks of one machine."""

    path: str

    def store(self, timeout: timedelta) -> dist.Store:
        """Open it."""
        store = dist.FileStore(self.path)
        store.set_timeout(timeout)
        return store


Meeting = AtHost | InFile


@contextmanager
def local_meeting() -> Iterator[InFile]:
    """A store that only this user can reach.

    A `TCPStore` would look up each client's name, even over loopback. That takes seconds where DNS is slow, and a
    process that is forked meanwhile inherits the resolver's lock, and hangs.
    """
    with tempfile.TemporaryDirectory(prefix="sparsemesh-") as folder:
        yield InFile(os.path.join(folder, "store"))
