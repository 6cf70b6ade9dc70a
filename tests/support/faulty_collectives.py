"""Collectives with a planted fault, and rank programs that meet them. Ranks import this module by name."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from sparsemesh.checks.collectives import check_collectives, checker
from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.tools.collectives.bench import run_sweep
from sparsemesh.tools.collectives.check import watched_check

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


@contextmanager
def wrapped(**wrappers):
    """Put `wrapper(real, ...)` in place of each function of `torch.distributed`."""
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            stack.enter_context(patch.object(dist, name, partial(wrapper, getattr(dist, name))))
        yield


def finished(handle):
    if handle is not None:
        handle.wait()
    return handle


def swap_two_chunks(real, output, input, **options):
    """Rank 3 sends its chunks for ranks 1 and 2 each to the other."""
    if dist.get_rank() == 3 and "input_split_sizes" not in options and dist.get_world_size(options["group"]) == 4:
        input = input.view(4, -1)[[0, 2, 1, 3]].flatten()
    return real(output, input, **options)


def swap_the_splits(real, output, input, output_split_sizes=None, input_split_sizes=None, **options):
    return real(output, input, input_split_sizes, output_split_sizes, **options)


def drop_a_term(real, tensor, op=dist.ReduceOp.SUM, **options):
    """Rank 1 adds nothing to a sum."""
    if dist.get_rank() == 1 and op == dist.ReduceOp.SUM:
        tensor.zero_()
    return real(tensor, op=op, **options)


def stale():
    """A buffer that has been used before gets what it got then."""
    seen = {}

    def wrapper(real, output, input, **options):
        handle = finished(real(output, input, **options))
        key = (output.data_ptr(), output.shape, output.dtype)
        last = seen.get(key)
        seen.clear()
        seen[key] = output.clone()
        if last is not None:
            output.copy_(last)
        return handle

    return wrapper


def strided_chunks(real, output, input, **options):
    """Chunks are dealt like GPUs, instead of being cut."""
    return real(output, input.view(-1, dist.get_world_size(options["group"])).T.flatten(), **options)


def overrun(real, tensor, *arguments, **options):
    handle = finished(real(tensor, *arguments, **options))
    tensor.as_strided([len(tensor) + 1], [1])[-1] = 0
    return handle


class Done:
    def wait(self):
        return True


def early_handle(real, tensor, *arguments, async_op, **options):
    """The handle is done before the data is there."""
    real(tensor.clone() if async_op else tensor, *arguments, **options)
    return Done()


def newest_first():
    """Of five receives that are posted together, the first gets the last message."""
    posted = []

    def wrapper(real, tensor, *arguments):
        posted.append(tensor)
        if len(posted) == 5:
            while posted:
                real(posted.pop(), *arguments)

    return wrapper


def any_root(real, tensor, *arguments, **options):
    return None if "group_src" in options else real(tensor, *arguments, **options)


def no_barrier(real, **options):
    return Done()


def refuse(real, *arguments, **options):
    raise RuntimeError("=this backend does not support it")


def explode(real, *arguments, **options):
    raise RuntimeError("the link\nis down")


# Each arm is the operations that it is tried on, and its wrappers.
ARMS = {
    "swapped chunks": (["all_to_all", "all_gather"], {"all_to_all_single": swap_two_chunks}),
    "swapped splits": (["all_to_all", "all_gather"], {"all_to_all_single": swap_the_splits}),
    "dropped term": (["all_reduce", "reduce_scatter"], {"all_reduce": drop_a_term}),
    "stale data": (["all_gather", "broadcast"], {GATHER: stale()}),
    "strided chunks": (["reduce_scatter"], {SCATTER: strided_chunks}),
    "overrun": (["scatter"], {"scatter": overrun}),
    "early handle": (["scatter"], {"scatter": early_handle}),
    "reordered": (["send_recv"], {"recv": newest_first()}),
    "any root": (["invalid_root"], {"broadcast": any_root}),
    "no barrier": (["barrier"], {"barrier": no_barrier}),
    "refusal": (["gather", "scatter"], {"gather": refuse}),
    "error": (["gather", "scatter"], {"gather": explode}),
}


def only(operations):
    """Large tensors take most of the time, so only one contract keeps them."""
    quick = [each for each in CONTRACTS if not each.large or each.name == "all_to_all (equal splits, 3 MiB, float32)"]
    return patch.object(
        checker, "CONTRACTS", [each for each in quick if not operations or each.operation in operations]
    )


def check_only(operations=(), group=None):
    with only(operations):
        return check_collectives(group)


def check_with_swapped_chunks(folder, rank):
    with only(["all_to_all"]), wrapped(all_to_all_single=swap_two_chunks):
        watched_check(folder, rank)


def every_arm(rank):
    for name, (operations, wrappers) in ARMS.items():
        rank.begin(name)
        with wrapped(**wrappers):
            rank.tell((name, check_only(operations)))
        dist.all_reduce(torch.zeros(1))  # Gloo's barrier can raise the error of the call before it again.

    rank.begin("mesh")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("apart", "near"))
    rank.tell(("mesh", check_only(group=mesh["apart"])))
    for name, group in (("whole mesh", mesh), ("outsider", dist.new_group([3])), ("not a group", "world")):
        try:
            rank.tell((name, check_only(["broadcast"], group)))
        except (ValueError, TypeError) as error:
            rank.tell((name, str(error)))

    rank.begin("bench")
    try:
        with wrapped(all_reduce=drop_a_term):
            run_sweep({"all_reduce": [1024]}, rank)
    except Exception as error:
        rank.tell(("wrong bench", str(error)))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stick():
    time.sleep(600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def check_with_mishap(mishap, victim, folder, rank):
    """The real check, in which `mishap` befalls one rank at its first broadcast."""
    (folder / f"pid{dist.get_rank()}").write_text(str(os.getpid()))

    def wrapper(real, *arguments, **options):
        dist.barrier()  # Else the victim could go while another rank is still in the contract before.
        if dist.get_rank() == victim:
            mishap()
        return real(*arguments, **options)

    with wrapped(broadcast=wrapper):
        watched_check(folder, rank)


check_and_die = partial(check_with_mishap, die, 1)
check_and_freeze = partial(check_with_mishap, freeze, 1)


def tell_and_stick(folder, rank):
    rank.tell("last words")
    (folder / "told").touch()
    stick()


def check_quickly(folder, rank):
    with only(["all_reduce", "barrier"]):
        watched_check(folder, rank)


def is_running(pid):
    """A zombie has ended, though nobody has asked how."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
