"""The selector's menus: what the rule and the tables choose, and that every config compiles."""

from itertools import product
from pathlib import Path

import pytest
import torch
from menus import printed_by
from moe_cases import KERNEL_DEVICE
from tables import H100, row, write
from triton import OutOfResources

from sparsemesh import select_topk
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.selection import dispatch, operators
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import SELECT, portable_rule
from sparsemesh.selection.problem import Request

LENGTHS = [1, *(2**power + more for power in range(8, 30) for more in (0, 1))]
SHAPES = [SelectShape(*sizes) for sizes in product((1, 4, 8, 16, 64, 4096), LENGTHS, (512, 10_000))]


@pytest.mark.parametrize("gpu", TYPICAL_GPUS.values(), ids=TYPICAL_GPUS)
def test_the_rule_uses_the_menu_and_nothing_else(gpu):
    menu, chosen = SELECT.menu(gpu), {shape: SELECT.heuristic(shape, gpu) for shape in SHAPES}
    assert [(shape, name) for shape, name in chosen.items() if not menu[name].suits(shape)] == []
    # On Hopper the Triton kernels are there for the tuner, and for a GPU with no room for a cluster.
    in_triton = {name for name, option in menu.items() if not option.config.hopper}
    assert menu.keys() - set(chosen.values()) == (in_triton if gpu.arch == 90 else set())


def test_the_portable_rule_takes_a_radix_search_only_where_no_tile_drops_three_quarters():
    for shape in (SelectShape(*sizes) for sizes in product((1, 4096), (1, 2**15, 2**16, 2**30), (1, 8192, 8193))):
        config = SELECT.configs[portable_rule(shape, 108)]
        assert (config.levels, config.takes(shape.scores, shape.k)) == (shape.k <= 8192 or shape.scores <= 2**15, True)


@pytest.mark.parametrize(
    ("forced", "k", "runs"),
    [("hopper-8x8192", 512, "tile-4096"), ("tile-1024", 513, "tile-8192"), ("tile-1024", 9000, "spread-8")],
)
def test_a_config_that_cannot_run_gives_way_to_the_portable_rule(monkeypatch, forced, k, runs):
    ran, request = [], Request(torch.empty(1, 1, 2**15 + (k > 512), device="meta"), k)
    monkeypatch.setattr(dispatch.triton, "select", lambda request, out, config: ran.append(config))
    dispatch.select(request, request.new_out(), SELECT.configs[forced], TYPICAL_GPUS["portable"])
    assert ran == [SELECT.configs[runs]]


def test_on_hopper_the_rule_reads_a_row_once_if_any_cluster_can_hold_it():
    for shape in SHAPES:
        config = SELECT.configs[SELECT.heuristic(shape, H100)]
        assert config.blocks * config.tile >= min(shape.scores, 2**19)


def test_the_h100s_table_has_each_length_up_to_a_million_and_a_config_that_holds_it(tuning_dir):
    for rows, power, k in product((1, 4, 64, 256, 8192), range(10, 21), (512, 2048)):
        choice = SELECT.choose(SelectShape(rows, 2**power, k), H100)
        assert choice.config.blocks * choice.config.tile >= min(2**power, 2**19)
        assert choice.row["shape"] == {"rows": rows, "scores": 2**power, "k": k} or rows == 8192


@pytest.fixture
def launched(monkeypatch, tuning_dir):
    """From the length of a row, to the configs that are tried for it on an H100 with no room for a cluster of 16."""

    def launch(request, out, config, gpu):
        tried.append(next(name for name, known in SELECT.configs.items() if known == config))
        if config.blocks == 16:
            raise OutOfResources(1, 0, "room")

    def launched(count):
        tried.clear()
        select_topk(torch.empty(1, count, device=KERNEL_DEVICE), 512)
        return tried

    tried = []
    monkeypatch.setattr(operators, "gpu_of", lambda device: H100._replace(sms=16))
    monkeypatch.setattr(dispatch, "select", launch)
    return launched


def test_a_length_takes_the_row_of_the_next_power_of_two(tuning_dir, launched):
    rows = row(SelectShape(1, 2**15, 512), "hopper-1x32768"), row(SelectShape(1, 2**16, 512), "hopper-4x16384")
    write(tuning_dir, *rows, op=SELECT)
    assert launched(2**15) == ["hopper-1x32768"]
    assert launched(2**15 + 1) == ["hopper-4x16384"]


def test_a_row_tuned_for_decoding_does_not_answer_for_prefill(tuning_dir):
    write(tuning_dir, row(SelectShape(1, 2**15, 512), "hopper-8x4096"), op=SELECT)
    assert SELECT.choose(SelectShape(4096, 2**15, 512), H100).name == "hopper-1x32768"


def test_a_cluster_with_no_room_gives_way_once_to_one_that_also_holds_the_row(tuning_dir, launched):
    write(tuning_dir, row(SelectShape(1, 2**18, 512), "hopper-16x16384"), op=SELECT)
    with pytest.warns(RuntimeWarning, match="does not fit"):
        assert launched(200_000) == ["hopper-16x16384", "hopper-16x32768", "hopper-8x32768"]
    assert launched(200_001) == ["hopper-8x32768"]


@pytest.mark.parametrize(("menu", "triton"), [("sm_90", ""), ("sm_100", "3.9"), ("portable", "3.6")])
def test_every_config_compiles_fits_and_does_not_spill(menu, triton):
    kernels = printed_by(Path(__file__).with_name("compile_menu.py"), menu, triton=triton)
    # Under 3.9, ptxas gives up two words to hold one of these to 40 registers.
    known = {"count_part_kernel": 8} if menu == "portable" and kernels[0]["triton"].startswith("3.9.") else {}
    assert [k for k in kernels if k["misfit"] or k["spilled"] > known.get(k["kernel"], 0)] == []
    # More would mean that Triton moves a tile between threads.
    assert [k for k in kernels if "tile" in k["kernel"] and k["shared_memory"] > 2048] == []
    expected = {"select_row_kernel", "count_part_kernel", "write_part_kernel"}
    expected |= {"select_rows"} if menu == "sm_90" else {"keep_tile_kernel", "select_tile_kernel"}
    assert {kernel["kernel"] for kernel in kernels} == expected
