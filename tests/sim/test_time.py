"""Predicted times, against figures worked out by hand. On the toy machine a megabyte takes a millisecond."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytest import approx  # noqa: PT013

from sparsemesh import select_topk, simulate

MS, US = 1e-3, 1e-6


def _megabytes(count=1):
    return torch.empty(count * 10**6, dtype=torch.uint8)


def _sending(*messages):
    """Each is (source, target, megabytes)."""

    def program():
        works = [dist.isend(_megabytes(n), b) for a, b, n in messages if a == dist.get_rank()]
        works += [dist.irecv(_megabytes(n), a) for a, b, n in messages if b == dist.get_rank()]
        for work in works:
            work.wait()

    return program


def _ends(result):
    return {(op.rank, op.peer): op.end for op in result.op_log if op.op == "send"}


def test_a_message_follows_its_route(toy):
    result = simulate(_sending((0, 5, 1)), toy({"members": 6, "grid": "2x3"}))
    assert result.op_log[0][:7] == (0, "send", 5, 10**6, 0, approx(MS + 3 * US), 3)
    assert [load.link[:2] for load in result.link_load] == [(0, 1), (1, 2), (2, 5)]
    assert [load.bytes for load in result.link_load] == [10**6] * 3


def test_messages_share_a_link_and_only_that(toy):
    result = simulate(_sending((0, 2, 1), (1, 2, 3), (2, 0, 1)), toy())
    assert _ends(result) == approx({(0, 2): 2 * MS + US, (1, 2): 4 * MS + US, (2, 0): MS + US})
    assert str(result.link_load[0].link) == "level 0 switch 0 -> device 2"


def test_what_a_slow_flow_leaves_goes_to_the_others(toy):
    ends = _ends(simulate(_sending((0, 3, 1), (1, 3, 1), (2, 3, 1), (0, 1, 2)), toy()))
    assert ends == approx(dict.fromkeys(ends, 3 * MS + US))


@pytest.mark.parametrize(
    ("levels", "megabytes", "algorithm", "seconds"),
    [
        ([{"trees": False}], 4, "ring", 6 * MS + 6 * US),
        ([{"members": 15}], 0, "tree", 6 * US),
        ([{"reduction": {"efficiency": 1, "latency": "5 us"}}], 4, "in-switch", 5 * MS + 7 * US),
        ([{"trees": False, "chunk": "60 us"}], 4, "ring", 6 * MS + 6 * US + 2 * 0.6 * MS),
        # Each of four ports carries a quarter of the bytes, once each way, at a tenth of the speed.
        ([{}, {"members": 2, "bandwidth": "0.1 GB/s"}], 4, "hierarchical (ring, ring)", 10 * MS + 8 * US),
    ],
)
def test_an_all_reduce_takes_its_fastest_algorithm(toy, levels, megabytes, algorithm, seconds):
    result = simulate(lambda: dist.all_reduce(_megabytes(megabytes)), toy(*levels), values=False)
    assert (result.op_log[0].detail, result.seconds) == (algorithm, approx(seconds))


def test_a_collective_on_a_grid_runs_on_its_snake(toy):
    result = simulate(lambda: dist.all_reduce(_megabytes(8)), toy({"members": 8, "grid": "2x4"}), values=False)
    assert result.seconds == approx(14 * MS + 14 * US)
    assert len(result.link_load) == 8


@pytest.mark.parametrize(("async_op", "seconds", "exposed"), [(False, 5 * MS, 3 * MS), (True, 3 * MS, MS)])
def test_async_communication_overlaps_compute(toy, async_op, seconds, exposed):
    def program():
        work = dist.all_reduce(_megabytes(3), async_op=async_op)
        torch.empty(1000, 1000) @ torch.empty(1000, 1000)
        if async_op:
            work.wait()

    result = simulate(program, toy(), ranks=2, values=False)
    assert result.seconds == approx(seconds + 2 * US)
    assert result.overlap[0] == approx((2 * MS, 3 * MS + 2 * US, exposed + 2 * US, 0))


def test_a_late_rank_holds_up_the_others_and_clocks_are_simulated(toy):
    def program():
        time.sleep(60 * dist.get_rank())
        dist.barrier()
        return time.perf_counter()

    result = simulate(program, toy(), ranks=2)
    assert result.returns == approx([60 + 2 * US] * 2, abs=1e-9)
    assert [each.waiting for each in result.overlap] == approx([60, 0])


def test_polling_ends_soon_after_the_transfer(toy):
    def program():
        work = dist.all_reduce(_megabytes(50), async_op=True)
        while not work.is_completed():
            pass

    assert 50 * MS < simulate(program, toy(), ranks=2, values=False).seconds < 52 * MS


def test_streams_overlap_until_one_waits(toy):
    def program():
        side, x = torch.cuda.Stream(), torch.empty(1000, 1000)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        with torch.cuda.stream(side):
            dist.all_reduce(_megabytes(3))
        x @ x
        torch.cuda.current_stream().wait_stream(side)
        x @ x
        end.record()
        return start.elapsed_time(end)

    assert simulate(program, toy(), ranks=2, values=False).returns == approx([5.002] * 2)


def _attention(causal, width=128):
    q = torch.empty(1, 2, 1000, width, dtype=torch.bfloat16)
    return torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=causal)


@pytest.mark.parametrize(
    ("work", "seconds"),
    [
        (lambda: torch.empty(500, 1000).half() @ torch.empty(1000, 2000, dtype=torch.half), 0.03 * MS + 0.5 * MS),
        (lambda: torch.empty(1, 1000) @ torch.empty(1000, 1000), 4_008_000 / 1e11),
        (lambda: torch.empty(1000, 1000).T + torch.empty(1000, 1000).T, 12_000_000 / 1e11),
        (lambda: torch.empty(1000, 1000) + torch.empty(1000), (8_004_000 + 2_300_000) / 1e11),
        (lambda: torch.empty(1000, 1000).t().view(1000, 10, 100)[1:], 0),
        (lambda: _attention(False), 0.512 * (1000 + 256) * US),
        (lambda: _attention(True), 0.512 * (500 + 256) * US),
        (lambda: _attention(True, width=32), 0.256 * (500 + 256) * US),
    ],
)
def test_an_op_takes_the_longer_of_its_arithmetic_and_its_bytes(toy, work, seconds):
    assert simulate(work, toy(), ranks=1, values=False).seconds == approx(seconds)


def _selecting(rows, scores, k, topology):
    return simulate(lambda: select_topk(torch.empty(rows, scores), k).shape, topology, ranks=1, values=False)


def test_selection_takes_about_what_the_benchmark_measured():
    stored = json.loads((Path(__file__).parents[2] / "benchmarks/results/select-h100.json").read_text())
    for workload in stored["workloads"].values():
        rows, scores, k, plane, _ = workload["shape"].values()
        if plane == "levels":
            measured = workload["implementations"]["sparsemesh"]["time"]["ms"] * MS
            assert _selecting(rows, scores, k, "h100-8").seconds == approx(measured, rel=0.15)


def test_selection_beyond_the_table_grows_with_its_rows_and_without_a_table_says_so():
    few, many = (_selecting(rows, 2**15, 2048, "h100-8") for rows in (4096, 40_960))
    assert many.seconds == approx(10 * few.seconds, rel=0.05)
    assert ["selection" in " ".join(run.notes) for run in (few, _selecting(1, 4096, 8, "a100-8"))] == [False, True]
