"""The selector's menus: what the rule and the tables choose, and that every config compiles."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from tables import H100, row, write

from sparsemesh.card import TYPICAL_CARDS
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import ONE_BLOCK, SELECT

LENGTHS = [1, *(2**power + more for power in range(8, 30) for more in (0, 1))]
SHAPES = [SelectShape(rows, scores, 512) for rows, scores in product((1, 4, 8, 16, 64, 4096), LENGTHS)]


@pytest.mark.parametrize("card", TYPICAL_CARDS.values(), ids=TYPICAL_CARDS)
def test_the_rule_uses_the_menu_and_nothing_else(card):
    menu, chosen = SELECT.menu(card), {shape: SELECT.heuristic(shape, card) for shape in SHAPES}
    assert [(shape, name) for shape, name in chosen.items() if not menu[name].suits(shape)] == []
    # On Hopper the Triton kernels are there for the tuner, and for a card with no room for a cluster.
    assert menu.keys() - set(chosen.values()) == ({ONE_BLOCK, "spread-128"} if card.arch == 90 else set())


def test_on_hopper_the_rule_reads_a_row_once_if_any_cluster_can_hold_it():
    for shape in SHAPES:
        config = SELECT.configs[SELECT.heuristic(shape, H100)]
        assert config.blocks * config.tile >= min(shape.scores, 2**19)


def test_a_length_takes_the_row_of_the_next_power_of_two(tuning_dir):
    rows = row(SelectShape(64, 2**15, 512), "hopper-1x32768"), row(SelectShape(64, 2**16, 512), "hopper-2x32768")
    write(tuning_dir, *rows, op=SELECT)
    names = [SELECT.choose(SelectShape(64, scores, 512), H100).name for scores in (2**15, 2**15 + 1)]
    assert names == ["hopper-1x32768", "hopper-2x32768"]


@pytest.mark.parametrize(("menu", "triton"), [("sm_90", ""), ("sm_100", "3.9"), ("portable", "3.6")])
def test_every_config_compiles_fits_and_does_not_spill(menu, triton):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if (folder := Path(sys.prefix) / f"triton-{triton}").is_dir():  # `make test` installs these.
        environment["PYTHONPATH"] = str(folder)
    command = [sys.executable, Path(__file__).with_name("compile_menu.py"), menu]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = list(map(json.loads, result.stdout.splitlines()))
    assert [kernel for kernel in kernels if kernel["misfit"] or kernel["spilled"]] == []
    assert kernels[0]["triton"].startswith(triton) or not folder.is_dir()
    expected = {"select_row_kernel", "count_part_kernel", "write_part_kernel", *["select_rows"] * (menu == "sm_90")}
    assert {kernel["kernel"] for kernel in kernels} == expected
