"""The values are fit to be compared exactly, at sizes that no test can start."""

from functools import reduce

import pytest
import torch
import torch.distributed as dist

from sparsemesh.checks.collectives import Status, check_collectives, movement
from sparsemesh.checks.collectives.compare import Reduced
from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.values import DTYPES, EVERYONE, Chunk, Op, as_bytes, pattern
from sparsemesh.core import groups

STEPS = {Op.sum: torch.add, Op.avg: torch.add, Op.product: torch.mul, Op.max: torch.maximum, Op.min: torch.minimum}


def promise(op, dtype, ranks, destination=EVERYONE):
    return Reduced(0, range(ranks), dtype, op, Chunk(5, 0, destination, max(7, ranks | 1)))


def test_an_int64_can_be_read():
    assert pattern(Chunk(12, 3, 1, 2, start=40), torch.int64).tolist() == [12_00003_00001_000040, 12_00003_00001_000041]


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_two_chunks_are_alike(dtype):
    chunks = [Chunk(n, source, to, 7, at) for n in (1, 2) for source in range(9) for to in range(9) for at in (0, 7)]
    assert len({as_bytes(pattern(chunk, dtype)) for chunk in chunks}) == len(chunks)
    assert pattern(Chunk(1, 0, 0, 10_000), dtype).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", Op)
def test_a_reduction_is_exact_in_any_order_and_needs_every_term(op, dtype):
    if op == Op.avg and not dtype.is_floating_point:
        dtype = torch.float32
    for ranks in (2, 3, 5, 6, 7, 8, 24, 72, 256):
        due = promise(op, dtype, ranks)
        terms = [due.term(member) for member in due.members]
        for order in (terms, terms[::-1]):
            total = reduce(STEPS[op], order)
            assert due.judge(total / ranks if op == Op.avg else total).status == Status.passed, ranks
        if op == Op.avg:  # As NCCL does it.
            scaled = (term * torch.tensor(1 / ranks, dtype=dtype) for term in terms)
            assert due.judge(reduce(torch.add, scaled)).status == Status.passed, ranks
        for missing in {0, ranks // 2, ranks - 1}:
            assert not torch.equal(reduce(STEPS[op], terms[:missing] + terms[missing + 1 :]), total), ranks


def test_an_average_may_be_off_by_one_ulp_and_a_sum_by_none():
    def status(op, ulps):
        due = promise(op, torch.float32, 3)
        return due.judge((due.expected().view(torch.int32) + ulps).view(torch.float32)).status

    assert [status(Op.avg, 1), status(Op.avg, 2), status(Op.sum, 1)] == [Status.passed, Status.failed, Status.failed]


def test_a_wrong_reduction_is_decoded():
    due = promise(Op.sum, torch.int32, 4, destination=0)
    assert "with rank 2's term twice" in due.judge(due.expected() + due.term(2)).note
    assert "rank 0's term alone" in due.judge(due.term(0)).note
    assert "the sum of the chunks for rank 3" in due.judge(promise(Op.sum, torch.int32, 4, 3).expected()).note
    assert f"got 0 where {due.expected()[0]} belongs" in due.judge(torch.zeros(7, dtype=torch.int32)).note


@pytest.mark.parametrize("size", range(3, 10))
def test_uneven_splits_differ_from_their_transpose(size):
    def counts(splits):
        return torch.tensor([[splits(source, to, size) for to in range(size)] for source in range(size)])

    balanced, starved = counts(movement.balanced), counts(movement.one_receives_nothing)
    assert (balanced != balanced.T).any(1).all()
    assert torch.equal(balanced.sum(0), balanced.sum(1))
    assert (starved.sum(0) != starved.sum(1)).all()
    assert (starved.sum(0) == 0).sum() == 1


def test_contracts_have_names_of_their_own():
    assert len({contract.name for contract in CONTRACTS}) == len(CONTRACTS)


def test_the_old_names_serve_where_there_are_no_new_ones(monkeypatch):
    for new, old in (
        ("all_gather_single", "all_gather_into_tensor"),
        ("reduce_scatter_single", "reduce_scatter_tensor"),
    ):
        monkeypatch.setattr(dist, old, lambda: "old")
        monkeypatch.setattr(dist, new, lambda: "new", raising=False)
        assert getattr(groups, new)() == "new"
        monkeypatch.delattr(dist, new)
        assert getattr(groups, new)() == "old"


def test_it_says_when_there_is_no_group():
    with pytest.raises(ValueError, match="init_process_group"):
        check_collectives()
