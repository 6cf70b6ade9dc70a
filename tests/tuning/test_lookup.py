"""Where a call's config comes from."""

import json
import re
import subprocess
import sys
import timeit
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from moe_cases import KERNEL_DEVICE, make_case
from tables import H100, OPS, row, shape, write
from triton import OutOfResources

from sparsemesh import ForwardConfig, MoEConfig, Tile
from sparsemesh.core.devices import TYPICAL_GPUS, gpu_of
from sparsemesh.moe import dispatch
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tuning.lookup import HEURISTIC
from sparsemesh.tuning.table import SHIPPED, WRONG

OURS = str(FORWARD.table_file(SHIPPED, H100).path)
TILE = {"block_m": 64, "block_n": 64, "block_k": 32}
SMALL = {"model_width": 32, "expert_width": 32}  # far from every shipped row


def name(sizes, gpu=H100, **options):
    return FORWARD.choose(sizes, gpu, **options).name


def test_distance_is_by_ratio_not_by_difference(tuning_dir):
    write(tuning_dir, row(shape(10, **SMALL), "hopper-32"), row(shape(250, **SMALL), "hopper-16"))
    assert (name(shape(45, **SMALL)), name(shape(55, **SMALL))) == ("hopper-32", "hopper-16")


@pytest.mark.parametrize("other", [shape(128, 32), shape(64, 32), shape(64, 16, 4096), shape(64, 16, 2048, 1536)])
def test_each_of_the_four_sizes_counts(tuning_dir, other):
    write(tuning_dir, row(shape(64), "hopper-32"), row(other, "hopper-16"))
    assert (name(shape(64)), name(other)) == ("hopper-32", "hopper-16")


def test_a_row_answers_only_where_its_config_is_valid(tuning_dir):
    theirs = write(tuning_dir, row(shape(3, **SMALL), "hopper-16"))
    assert FORWARD.choose(shape(16, **SMALL), H100).source == str(theirs.path)
    # A table that was tuned for decoding must not slow training down, nor reach float32.
    assert FORWARD.choose(shape(65536, **SMALL), H100).source == OURS
    assert FORWARD.choose(shape(16, element_size=4, **SMALL), H100)[1:3] == ("generic", HEURISTIC)


def test_the_users_rows_win_their_ties_and_displace_no_nearer_row(tuning_dir):
    shipped = FORWARD.table_file(SHIPPED, H100).read().rows()
    tuned = [each for each in shipped if each["problem"] == shipped[0]["problem"]]
    # Another model of GPU does not lose them the tie.
    theirs = write(tuning_dir, *(row(MoEShape(**each["shape"]), each["config"], "NVIDIA H200") for each in tuned))
    for each in shipped:
        choice = FORWARD.choose(MoEShape(**each["shape"]), H100)
        assert (choice.name, choice.source) == (each["config"], str(theirs.path) if each in tuned else OURS)


def test_a_config_that_was_found_wrong_does_not_run_for_want_of_another(tuning_dir):
    skip = {"problem": "made up", "config": "generic", "reason": f"{WRONG}: out", "machine": {"card": H100.name}}
    FORWARD.table_file(tuning_dir, H100).update(lambda table: table.skipped.append(skip))
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"no config left.*'generic' was wrong"):
        name(shape(8, element_size=4))


def test_of_two_gpus_rows_ones_own_wins(tuning_dir):
    write(tuning_dir, row(shape(8), "hopper-32", "NVIDIA H200"), row(shape(8), "hopper-16"))
    assert (name(shape(8)), name(shape(8), H100._replace(name="NVIDIA H200"))) == ("hopper-16", "hopper-32")


def test_single_and_multi_rank_rows_are_apart(tuning_dir):
    gpu = TYPICAL_GPUS["sm_100"]
    write(tuning_dir, row(shape(64), "64x128"), gpu=gpu, multi_rank=True)
    assert name(shape(64), gpu, multi_rank=True) == "64x128"
    assert FORWARD.choose(shape(64), gpu)[1:3] == ("16x128", HEURISTIC)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda text: text[:-9], "damaged"), (lambda text: text.replace("hopper-32", "new"), "no config named new")],
)
def test_a_table_that_cannot_be_used_is_named_and_passed_over(tuning_dir, spoil, message):
    path = write(tuning_dir, row(shape(8), "hopper-32")).path
    path.write_text(spoil(path.read_text()))
    with pytest.warns(RuntimeWarning, match=f"{re.escape(str(path))}.*{message}"):
        assert FORWARD.choose(shape(8), H100).source == OURS


def test_a_folder_that_is_not_there_is_named(tuning_dir, monkeypatch):
    monkeypatch.setenv("SPARSEMESH_TUNING_DIR", str(tuning_dir / "typo"))
    with pytest.warns(RuntimeWarning, match="SPARSEMESH_TUNING_DIR.*typo"):
        assert FORWARD.choose(shape(8), H100).source == OURS


def test_a_row_that_turns_out_not_to_fit_gives_way_but_a_forced_config_is_refused(tuning_dir):
    op, tried, sizes = replace(FORWARD), [], shape(8, **SMALL)
    write(tuning_dir, row(sizes, "hopper-32"), row(shape(99, **SMALL), "hopper-16"))

    def launch(config):
        tried.append(config)
        if config == op.configs["hopper-32"]:
            raise OutOfResources(300, 200, "shared memory")

    with pytest.warns(RuntimeWarning, match="'hopper-32', from .* does not fit"):
        op.run(launch, sizes, H100)
    op.run(launch, sizes, H100)
    assert tried == [op.configs[name] for name in ("hopper-32", "hopper-16", "hopper-16")]
    with pytest.raises(ValueError, match=r"config does not fit.*needs 300"):
        op.run(launch, sizes, H100, op.configs["hopper-32"])


def test_where_nothing_fits_the_search_ends():
    def launch(config):
        raise OutOfResources(300, 200, "shared memory")

    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(ValueError, match="the heuristic's config 'hopper-16' does not fit"),
    ):
        replace(FORWARD).run(launch, shape(128), H100)


def test_a_row_of_another_element_size_is_never_near(tuning_dir):
    write(tuning_dir, row(shape(8, element_size=1), "hopper-16"))
    assert FORWARD.choose(shape(8), H100).source == OURS


def test_a_choice_costs_microseconds():
    sizes = shape(12345)
    assert min(timeit.repeat(lambda: FORWARD.choose(sizes, H100), number=100, repeat=20)) / 100 < 20e-6


def test_the_argument_beats_the_environment_which_beats_a_table(tuning_dir, monkeypatch):
    launched, case = [], make_case(8, 32, 32, 2, 1)
    real = dispatch.launch
    monkeypatch.setattr(dispatch, "launch", lambda *arguments: launched.append(arguments[-1]) or real(*arguments))
    for op in (FORWARD, BACKWARD):
        write(tuning_dir, row(shape(8, 2, **SMALL), "hopper-32"), gpu=gpu_of(torch.device(KERNEL_DEVICE)), op=op)
    case.run()
    monkeypatch.setenv("SPARSEMESH_MOE_FWD_CONFIG", json.dumps({"up": TILE, "down": TILE, "gather_once": True}))
    monkeypatch.setenv("SPARSEMESH_MOE_BWD_CONFIG", " generic\n")
    case.run()
    case.run(config=MoEConfig(FORWARD.configs["generic"]))
    assert launched[::2] == [
        FORWARD.configs["hopper-32"],
        ForwardConfig(Tile(**TILE), Tile(**TILE), gather_once=True),
        FORWARD.configs["generic"],
    ]
    assert launched[1::2] == [BACKWARD.configs[name] for name in ("hopper-32", "generic", "generic")]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("fast", "no config is named 'fast'.*hopper-16"),
        ("{up: 1}", "Invalid JSON.*column 2"),
        ({"up": TILE}, "down: Field required"),
        ({"up": TILE, "down": 64}, "down: Input should be an object"),
        ({"up": TILE | {"block": 1}, "down": TILE}, "up.block: Unexpected"),
        ({"up": TILE | {"block_m": 48}, "down": TILE}, "up: .*Tile.block_m must be one of"),
        ({"up": TILE | {"stages": True}, "down": TILE}, "up.stages: Input should be a valid integer"),
        ({"up": TILE | {"block_m": 256, "block_n": 256}, "down": TILE}, "does not fit in registers"),
        ({"up": TILE, "down": TILE, "gather_once": "yes"}, "gather_once: Input should be a valid boolean"),
        (asdict(BACKWARD.configs["generic"]), "activation: Unexpected.*with the fields up, down"),
    ],
)
def test_a_malformed_variable_is_refused_on_either_path(device, monkeypatch, value, reason):
    monkeypatch.setenv("SPARSEMESH_MOE_FWD_CONFIG", value if isinstance(value, str) else json.dumps(value))
    with pytest.raises(ValueError, match=f"SPARSEMESH_MOE_FWD_CONFIG is malformed.*{reason}"):
        make_case(device=device).run()


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_config_can_be_forced_as_json(op, monkeypatch):
    for config in op.configs.values():
        monkeypatch.setenv(op.variable, json.dumps(asdict(config)))
        assert op.from_environment().config == config


def test_a_choice_from_the_shipped_tables_needs_only_torch():
    program = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "chardet", "yaml"]))
from tables import FORWARD, H100, shape
assert FORWARD.choose(shape(8), H100).row
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1] / "support", check=True)


def test_an_impossible_variable_is_refused(monkeypatch):
    huge = {"block_m": 128, "block_n": 128, "block_k": 256, "stages": 8}
    monkeypatch.setenv("SPARSEMESH_MOE_BWD_CONFIG", json.dumps({"activation": TILE, "input": huge, "weights": TILE}))
    with pytest.raises(ValueError, match=r"SPARSEMESH_MOE_BWD_CONFIG does not fit.*shared memory: its 'input' tile"):
        make_case(8, 32, 32, 2, 1).run()
