"""The symmetric-memory transport without a GPU: its kernels' own source on the CPU, with a rank to a thread or process.

The experts' products take the plain path. Memory is sequentially consistent here, so this shows that the waits are in
the right places, and not that their fences are strong enough.
"""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import cuda_on_cpu
import torch
import torch.distributed as dist
from racing import Racing

from sparsemesh.hopper import launch
from sparsemesh.moe.parallel.symmetric import launches, memory, pool
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.spread import Scenario

CPU = torch.device("cpu")
LAYER = Layer(40, 16, 2, 3)
SMALL = Scenario(LAYER, 20)
_own = threading.local()


class LateStreams:
    """Stands in for `torch.cuda`, as a main stream that runs at once and a side stream that may not.

    By chance the side's launches run at once too, or as late as the main stream's waits allow.
    """

    def __init__(self):
        self.queue, self.done, self.main = [], 0, _Main(self)
        self.on_host_wait = lambda: None

    def Stream(self, priority=0):  # noqa: N802
        return self

    def current_stream(self, device):
        return self.main

    def wait_stream(self, main):
        pass

    def record_event(self):
        return _Event(self, self.done + len(self.queue))

    def run_through(self, end):
        while self.done < end:
            self.done += 1
            self.queue.pop(0)()

    def synchronize(self, device):
        assert not self.queue, "the side stream was never joined"

    def set_stream(self, stream):
        _own.queue = self.queue if stream is self else None
        if stream is not self and random.random() < 0.5:
            self.run_through(self.record_event().end)


class _Event:
    def __init__(self, side, end):
        self.side, self.end = side, end

    def synchronize(self):
        self.side.run_through(self.end)
        self.side.on_host_wait()


class _Main:
    def __init__(self, side):
        self.side = side

    def record_event(self):
        return _Event(self.side, 0)

    def wait_event(self, event):
        self.side.run_through(event.end)

    def wait_stream(self, side):
        self.wait_event(side.record_event())


def emulate(setattr_):
    """Send the transport's launches to the emulator."""

    def run(plan, device, peers, *arguments):
        (step,) = plan(peers, *arguments)
        start = partial(cuda_on_cpu.start, step, random.getrandbits(31), copy=peers[-3])
        start() if getattr(_own, "queue", None) is None else _own.queue.append(start)

    setattr_(launch, "run", run)
    setattr_(launches, "WARPS", 2)
    setattr_(pool, "streams_of", lambda device: LateStreams())


def share_memory(folder):
    """In a rank's process: map files instead of GPUs' memory, and run the kernels on them."""
    serials = count()

    def allocate(size, group, device):
        names = [
            f"{folder}/pool-{dist.get_world_size()}-{serial}-{n}"
            for serial in [next(serials)]
            for n in range(group.size())
        ]
        torch.from_file(names[group.rank()], True, size, dtype=torch.uint8).fill_(0x55)
        dist.barrier(group)
        mapped = [torch.from_file(name, True, size, dtype=torch.uint8) for name in names]
        dist.barrier(group)
        os.unlink(names[group.rank()])
        return memory.Mapping(mapped[group.rank()], tuple(each.data_ptr() for each in mapped), mapped)

    emulate(setattr)
    memory.allocate, memory.why_unfit = allocate, lambda device: None


def remove_wait(setattr_, name, folder):
    """From now on the kernel of this name goes on without its signals. It works on a GPU too."""
    file = cuda_on_cpu.edited_copy(launches.FOLDER, folder) / f"{name}.cu"
    assert file.read_text().count("!peers.await") == 1
    file.write_text(file.read_text().replace("!peers.await", "false && !peers.await"))
    setattr_(launches, "FOLDER", folder)


class Threads(Racing):
    """A launch here returns when its kernel has ended, so each rank needs a thread."""

    def __init__(self, *arguments, seconds=60, **options):
        super().__init__(*arguments, seconds=seconds, **options)

    def each(self, work):
        with ThreadPoolExecutor(len(self.pools)) as threads:
            return [future.result() for future in [threads.submit(work, rank) for rank in range(len(self.pools))]]

    def pause(self, seconds):
        time.sleep(min(100 * seconds, 0.03))
