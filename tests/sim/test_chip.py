"""Kernels on a chip's elements."""

import runpy
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
import torch

from sparsemesh import sim

EXAMPLE = Path(__file__).parents[2] / "examples" / "hierarchical_all_reduce.py"
MIB = 2**20


def _rotate(pe, rows):
    pe.send(pe.load(rows), "west")
    pe.store(rows, pe.recv("east"))


def test_the_hierarchical_all_reduce_checks_its_values(monkeypatch):
    main = runpy.run_path(str(EXAMPLE))["main"]
    monkeypatch.setitem(main.__globals__, "CUBES", (2, 2))
    counts = Counter(op.op for op in main().op_log)
    assert (counts["dma_read"], counts["dma_write"], counts["ipcq_copy"]) == (32, 32, 32 * 2 * (3 + 3 + 1))

    whole = main.__globals__["all_reduce"]
    monkeypatch.setitem(main.__globals__, "all_reduce", lambda pe, tile, levels: whole(pe, tile, levels[:1]))
    with pytest.raises(AssertionError, match="not equal"):
        main()


@pytest.mark.parametrize(("cubes", "longest"), [((2, 4), 1), ((3, 2), 1), ((1, 2), 1), ((1, 4), 3), ((3, 3), 2)])
def test_the_ring_is_a_snake_or_says_why_not(cubes, longest):
    chip, count = sim.Chip(cubes=cubes, elements=1), cubes[0] * cubes[1]
    placed = chip.place(rows := torch.randn(count, 5), cube="rows")
    result = chip.launch(_rotate, placed)
    assert torch.equal(placed.gather(), rows.roll(-1, 0))
    assert sorted(op.hops for op in result.op_log if op.op == "ipcq_copy") == [1] * (count - 1) + [longest]
    assert [f"takes {longest} hops" in note for note in result.notes] == [True] * (longest > 1)


@pytest.mark.parametrize(("cube", "element"), list(product(["replicated", "rows", "columns"], repeat=2)))
def test_each_level_divides_what_the_one_above_got(cube, element):
    chip, whole = sim.Chip(cubes=(1, 2), elements=3), torch.randn(7, 11)
    placed = chip.place(whole, cube=cube, element=element)

    def parts(tensor, how, count):
        return [tensor] * count if how == "replicated" else tensor.tensor_split(count, int(how == "columns"))

    expected = [part for shard in parts(whole, cube, 2) for part in parts(shard, element, 3)]
    torch.testing.assert_close(chip.launch(lambda pe, region: pe.load(region), placed).returns, expected)
    assert torch.equal(placed.gather(), whole)


def test_replicas_that_differ_are_not_gathered():
    chip = sim.Chip(cubes=(1, 2), elements=1)
    chip.launch(lambda pe, out: pe.store(out, torch.full((3,), float(pe.cube))), placed := chip.place(torch.zeros(3)))
    assert placed.shard(cube=1).tolist() == [1, 1, 1]
    with pytest.raises(sim.MismatchError, match="the replicas differ"):
        placed.gather()


def test_scratch_is_accounted_and_overflow_lists_what_was_live():
    def kernel(pe, rows, keep):
        tiles = []
        for row in range(4):
            tiles = tiles[: keep * row]
            tiles.append(pe.load(rows[row]))

    chip = sim.Chip(cubes=(1, 1), elements=1)
    rows = chip.place(torch.zeros(4, 3 * MIB // 4, dtype=torch.uint8))
    result = chip.launch(kernel, rows, False)
    assert (result.peak_scratch, result.peak_memory) == ([3 * MIB // 4], [3 * MIB])
    with pytest.raises(sim.OutOfMemoryError, match=r"1\.5 MiB of 2 MiB are in use") as raised:
        chip.launch(kernel, rows, True)
    assert str(raised.value).count("live: 768 KiB, [786432] uint8, from load at") == 2


def test_a_full_queue_blocks_the_sender():
    def all_send_first(pe, count):
        for number in range(count):
            pe.send(torch.tensor([number]), "east")
        return [pe.recv("west").item() for _ in range(count)]

    def slow_receiver(pe):
        if pe.cube:
            torch.ones(256, 256) @ torch.ones(256, 256)
        for _ in range(5):
            pe.recv("west") if pe.cube else pe.send(torch.empty(1), "east")

    chip = sim.Chip(cubes=(1, 2), elements=1)
    assert chip.launch(all_send_first, 4).returns == [[0, 1, 2, 3]] * 2
    with pytest.raises(sim.DeadlockError, match=r"(?s)cube 0 -> cube 1 -> cube 0.*all 4 slots of the queue full"):
        chip.launch(all_send_first, 5)
    log = chip.launch(slow_receiver).op_log
    (gemm,), copies = ([op for op in log if op.op == name] for name in ("mm", "ipcq_copy"))
    assert copies[3].end < gemm.end / 10 < copies[4].start == pytest.approx(gemm.end)


def test_a_transfer_hides_behind_compute_until_its_tile_is_used():
    def kernel(pe, rows, ahead):
        first = pe.load(rows[0])
        second = pe.load(rows[1]) if ahead else None
        first @ first
        second = second if ahead else pe.load(rows[1])
        second @ second

    chip = sim.Chip(cubes=(1, 1), elements=1)
    rows = chip.place(torch.zeros(2, 250, 250))
    load, gemm_seconds = 100e-9 + 250_000 / 1e12, 20e-9 + 2 * 250**3 / 4e12
    assert chip.launch(kernel, rows, True).seconds == pytest.approx(load + 2 * gemm_seconds)
    assert chip.launch(kernel, rows, False).seconds == pytest.approx(2 * load + 2 * gemm_seconds)


def test_a_tile_that_is_leaving_cannot_be_overwritten_yet():
    def kernel(pe):
        pe.send(tile := torch.empty(MIB, dtype=torch.uint8), "east")
        tile.zero_()
        pe.recv("west")

    copy, zero = (op for op in sim.Chip(cubes=(1, 2), elements=1).launch(kernel).op_log if op.rank == 0)
    assert zero.start == copy.end > MIB / 128e9


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda pe, x: pe.load(x) + OUTSIDE, "not in this element's scratch"),
        (lambda pe, x: pe.load(OUTSIDE), "takes a region first"),
        (lambda pe, x: pe.store(x, torch.ones(1)), r"a \[1\] torch.float32 tile for a \[4\]"),
        (lambda pe, x: pe.load(x[[0, 1]]), "takes integers and slices"),
        (lambda pe, x: pe.recv("north"), "direction must be"),
        (lambda pe, x: pe.recv("east", level="cubes"), "level must be"),
        (lambda pe, x: pe.send(pe.load(x), "east"), "never received 1 of the tiles"),
    ],
)
def test_a_kernels_mistake_names_its_line(kernel, words):
    chip = sim.Chip(cubes=(1, 2), elements=1)
    with pytest.raises(sim.SimulationError, match=rf"(?s){words}.*test_chip\.py"):
        chip.launch(kernel, chip.place(OUTSIDE))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sim.Chip("h100-8"), "is no chip"),
        (lambda: sim.Chip(cubes=(2, 5)), "cubes must be"),
        (lambda: sim.Chip(packages=2), "packages must be from 1 to the 1"),
        (lambda: sim.Chip("cube-99x4x4"), "the limit is 4096"),
        (lambda: sim.Chip().place(OUTSIDE, cube="row"), "cube must be 'replicated'"),
        (lambda: sim.Chip().launch(_rotate, sim.Chip().place(OUTSIDE)), "not on this chip"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_tile_can_signal_a_store():
    def kernel(pe, shared):
        if pe.element == 0:
            pe.store(shared, torch.ones(1000))
            pe.send(torch.empty(1), "east", level="element")
            return None
        return pe.recv("west", level="element"), pe.load(shared)

    chip = sim.Chip(cubes=(1, 1), elements=2)
    result = chip.launch(kernel, chip.place(torch.zeros(1000)))
    ops = {op.op: op for op in result.op_log}
    assert ops["dma_write"].end <= ops["ipcq_copy"].start < ops["ipcq_copy"].end <= ops["dma_read"].start
    assert result.returns[1][1].all()


ACCESSES = {
    "load": lambda pe, shared: pe.load(shared[1:]),
    "store": lambda pe, shared: pe.store(shared[:2], torch.full((2,), 1.0 + pe.element)),
}


@pytest.mark.parametrize(("first", "second"), [("load", "store"), ("store", "load"), ("store", "store")])
@pytest.mark.parametrize("signal", ["before", "after"])
def test_accesses_that_no_tile_puts_in_order_are_a_race(first, second, signal):
    def kernel(pe, shared):
        if pe.element == 0:
            steps = [lambda: pe.send(torch.empty(1), "east", level="element"), lambda: ACCESSES[first](pe, shared)]
            for step in steps if signal == "before" else reversed(steps):
                step()
        elif pe.element == 1:
            pe.send(pe.recv("west", level="element"), "east", level="element")
        else:
            pe.recv("west", level="element")
            ACCESSES[second](pe, shared)

    chip = sim.Chip(cubes=(1, 1), elements=3)
    if signal == "before":
        with pytest.raises(sim.SimulationError, match=rf"race: element 2 {second}s .* element 0 uses.*\n.*test_chip"):
            chip.launch(kernel, chip.place(torch.zeros(3)))
    else:
        chip.launch(kernel, placed := chip.place(torch.zeros(3)))
        assert placed.gather()[0] == (3 if second == "store" else 1)
