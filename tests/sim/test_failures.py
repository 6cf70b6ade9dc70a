"""What would hang or corrupt a real job raises at once, with ranks and lines."""

import pytest
import torch
import torch.distributed as dist

from sparsemesh import sim, simulate


def _message(error, program, topology="h100-8", **options):
    with pytest.raises(error) as raised:
        simulate(program, topology, **{"ranks": 3} | options)
    return str(raised.value)


def test_a_deadlock_names_its_cycle_and_lines():
    def program():
        dist.recv(torch.empty(4), (dist.get_rank() + 1) % 3)

    message = _message(sim.DeadlockError, program)
    assert "rank 0 -> rank 1 -> rank 2 -> rank 0" in message
    assert "rank 2 waits for rank 0 in recv(4 x float32, from 0)" in message
    assert message.count(f"test_failures.py:{program.__code__.co_firstlineno + 1}: `dist.recv(") == 3


def test_groups_that_are_used_in_two_orders_deadlock():
    def program():
        for group in [dist.new_group(), dist.new_group()][:: -1 if dist.get_rank() else 1]:
            dist.barrier(group)

    assert "rank 0 -> rank 1 -> rank 0" in _message(sim.DeadlockError, program, ranks=2)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_rank_that_skips_a_collective_is_named(async_op):
    message = _message(sim.DeadlockError, lambda: dist.get_rank() == 2 or dist.barrier(async_op=async_op))
    assert "waits for rank 2, which has finished" in message


def test_a_loop_that_polls_ends_too():
    def program():
        work = dist.irecv(torch.empty(1), 1 - dist.get_rank())
        while not work.is_completed():
            pass

    assert "rank 0 -> rank 1 -> rank 0" in _message(sim.DeadlockError, program, ranks=2)


@pytest.mark.parametrize(
    ("what", "odd_one"),
    [
        ("op", lambda: dist.broadcast(torch.ones(4), 0)),
        ("size", lambda: dist.all_reduce(torch.ones(5))),
        ("dtype", lambda: dist.all_reduce(torch.ones(4, dtype=torch.int32))),
        ("reduce op", lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX)),
    ],
)
def test_a_mismatch_cannot_be_caught_and_shows_both_calls(what, odd_one):
    def program():
        try:
            odd_one() if dist.get_rank() == 2 else dist.all_reduce(torch.ones(4))
        except Exception:
            return

    message = _message(sim.MismatchError, program)
    assert f"rank 0 and rank 2 differ in the {what} of" in message
    assert message.count("test_failures.py:") == 2


def test_splits_and_messages_must_agree():
    def splits():
        dist.all_to_all_single(torch.empty(3), torch.ones(3), [1, 2], [1, 2])

    def message():
        dist.recv(torch.empty(3), 0) if dist.get_rank() else dist.send(torch.ones(2), 1)

    assert "sends 1 elements to rank 0, which expects 2" in _message(sim.MismatchError, splits, ranks=2)
    assert "differ in size" in _message(sim.MismatchError, message, ranks=2)


@pytest.mark.parametrize("values", [True, False])
def test_a_full_memory_lists_what_is_live(toy, values):
    def program():
        kept = torch.empty(40, 2**20, dtype=torch.uint8)
        return kept, torch.empty_like(kept)

    message = _message(torch.OutOfMemoryError, program, toy(), values=values)
    assert "needs 40 MiB, and 40 MiB of 64 MiB are in use" in message
    assert "live: 40 MiB, [40, 1048576] uint8, from empty at" in message


def test_an_unreachable_peer_is_named(toy):
    message = _message(sim.UnreachableError, dist.barrier, toy({"links": [[0, 1], [2, 3]]}))
    assert "no route leads from device 1 to device 2" in message


def test_one_ranks_exception_ends_all():
    def program():
        {0: "a", 2: "c"}[dist.get_rank()]
        dist.barrier()

    with pytest.raises(sim.RankError, match=r"rank 1 raised KeyError: 1\n  at .*test_failures.py") as raised:
        simulate(program, "h100-8", ranks=3)
    assert isinstance(raised.value.__cause__, KeyError)


def test_what_needs_a_real_gpu_names_its_line():
    message = _message(sim.SimulationError, lambda: torch.cuda.get_device_capability(0))
    assert "needs a real GPU" in message
    assert "get_device_capability" in message


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"fn": 3}, TypeError, "fn must be a function"),
        ({"ranks": 9}, ValueError, "from 1 to the 8 devices"),
        ({"ranks": 2.0}, ValueError, "ranks must be"),
        ({"topology": "h100-9999999x8"}, ValueError, "the limit is 4096"),
        ({"topology": "h100"}, ValueError, "neither a file nor built in"),
        ({"values": "no"}, TypeError, "values must be"),
        ({"routing": [0, 0]}, ValueError, "routing must be"),
        ({"fn": lambda: simulate(int, "h100-8")}, sim.RankError, "cannot start from a simulated program"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        simulate(**{"fn": int, "topology": "h100-8"} | arguments)
