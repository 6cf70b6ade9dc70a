"""`sparsemesh check select`: it passes on the real kernels, and fails in each way that it should."""

import json
from dataclasses import replace

import pytest
import torch
from faulty_probes import OnACrampedGPU, ShortOfSharedMemory
from tables import row, write
from triton import OutOfResources
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.devices import TYPICAL_GPUS, gpu_of
from sparsemesh.selection import dispatch, reference
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import ONE_BLOCK, SELECT
from sparsemesh.tools.check.gate import Outcome, Plan, Planted, Report
from sparsemesh.tools.selection import commands
from sparsemesh.tools.selection.check import DECODE, plan_select
from sparsemesh.tools.selection.planes import plane
from sparsemesh.tools.selection.probe import DIFFERS, LOST_WINNER, SelectProbe
from sparsemesh.tools.selection.timing import Duel, duel
from sparsemesh.tuning.lookup import forget

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SMALL = SelectProbe(SelectShape(1, 300, 20), pool=4)


def check_select(*arguments):
    return CliRunner().invoke(cli.app, ["check", "select", *arguments])


def test_the_real_kernels_pass():
    result = check_select("--json", "--rounds", "3")
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert {arm["caught"] for arm in report["red_arms"]} == {True}
    assert (report["checks"][0]["config"], {check["finding"] for check in report["checks"]}) == (ONE_BLOCK, {None})
    assert bool(report["timing"]) == torch.cuda.is_available()


@pytest.mark.parametrize("gpu", TYPICAL_GPUS.values(), ids=TYPICAL_GPUS)
def test_a_gpu_gets_its_whole_menu_at_every_size_and_the_fault_is_in_a_multi_block_path(gpu):
    plan = plan_select(gpu)
    assert len(DECODE) == 10
    assert set(plan.checks) >= {(probe, name) for probe in DECODE for name in SELECT.menu(gpu)}
    families = [name.split("-")[0] for _, _, name in plan.red_arms]
    assert families == [*["hopper"] * (gpu.arch == 90), "tile", "spread"]


def test_a_cluster_that_the_gpu_has_no_room_for_is_skipped(monkeypatch):
    monkeypatch.setattr(
        "sparsemesh.tools.selection.check.DECODE", [OnACrampedGPU(**vars(probe)) for probe in DECODE[-2:]]
    )
    monkeypatch.setattr("sparsemesh.tools.selection.check._RAGGED", [])
    monkeypatch.setattr("sparsemesh.tools.check.gate.usable_cores", lambda: 1)
    monkeypatch.setattr(commands, "plan_select", lambda _: plan_select(TYPICAL_GPUS["sm_90"]))
    monkeypatch.setattr(commands, "_duels", lambda *_: ([], []))
    result = check_select()
    assert result.exit_code == 0, result.stderr
    rows = {words[1]: words[2:] for words in map(str.split, result.stdout.splitlines()) if words[:1] == ["select"]}
    assert rows == {name: ["skipped" if "-16x" in name else "ok"] * 2 for name in SELECT.menus["sm_90"]}
    sixteens = "hopper-16x8192, hopper-16x16384, hopper-16x32768"
    assert f"6 of the checks, those of {sixteens}: this GPU has no room for a cluster of 16 blocks" in result.stdout
    assert "Passed: 40 checks" in result.stdout


def test_a_lack_of_anything_else_is_no_skip():
    with pytest.raises(OutOfResources):
        ShortOfSharedMemory(**vars(SMALL)).check("hopper-16x8192", DEVICE)


def test_without_nvrtc_it_says_that_the_hopper_kernel_did_not_run(monkeypatch):
    monkeypatch.setattr("sparsemesh.tools.check.gate.why_missing", lambda: "no NVRTC")
    assert plan_select(TYPICAL_GPUS["sm_90"]).not_checked[-1].endswith("no NVRTC")


def test_the_planes_are_what_they_are_called():
    causal, tied, few, masked, crowded = (
        plane(name, 2, 16_000, 512, torch.device("cpu")) for name in ("causal", "tied", "few", "masked", "crowded")
    )
    assert causal.isfinite().sum(1).tolist() == [14_999, 15_000]
    assert (causal[:, :14_999] == 0).float().mean().item() == pytest.approx(0.4, abs=0.01)
    assert (len(tied.unique()), few.isfinite().sum(1).tolist(), masked.isneginf().all()) == (1, [256, 256], True)
    assert (len(crowded[0].unique()), crowded.max() - crowded.min() < 0.002) == (16_000, True)


def test_a_red_arm_that_matches_fails_whatever_else_passed(monkeypatch):
    plan = Plan([(LOST_WINNER, replace(SMALL, red_arm=False), ONE_BLOCK)], [(SMALL, ONE_BLOCK)], [])
    monkeypatch.setattr(commands, "plan_select", lambda gpu: plan)
    result = check_select()
    assert (result.exit_code, "planted fault was not caught" in result.stderr) == (1, True)


def test_a_slot_that_is_left_unwritten_is_found(monkeypatch):
    real = dispatch.select

    def lazy(request, out, *rest):
        last = out[..., -1].clone()
        real(request, out, *rest)
        out[..., -1] = last

    monkeypatch.setattr(dispatch, "select", lazy)
    assert SMALL.check(ONE_BLOCK, DEVICE).startswith(f"{DIFFERS}: 1 slots")


@pytest.mark.parametrize(("microseconds", "tuned", "status"), [(10.6, True, 1), (10.4, True, 0), (99, False, 0)])
def test_a_slow_multi_block_path_fails_only_on_a_gpu_with_a_table(monkeypatch, microseconds, tuned, status):
    report = Report([Planted("a fault", True, DIFFERS)], [Outcome("select", ONE_BLOCK, "small", None)])
    monkeypatch.setattr("sparsemesh.tools.check.configs.run_gate", lambda *_: report)
    monkeypatch.setattr(commands, "_duels", lambda *_: ([Duel("small", "spread-8", microseconds, 10, tuned)], []))
    result = check_select()
    assert (result.exit_code, "Passed" in result.stdout) == (status, status == 0)
    assert ("for information" in result.stdout) != tuned
    assert json.loads(check_select("--json").stdout)["passed"] == (status == 0)


def test_a_duel_times_what_the_table_chose(tuning_dir):
    gpu = gpu_of(DEVICE)
    other = next(name for name, option in SELECT.menu(gpu).items() if option.suits(SMALL.shape))
    for name, model in (ONE_BLOCK, gpu.name), (other, "another model"), (other, gpu.name):
        SELECT.table_file(tuning_dir, gpu).path.unlink(missing_ok=True)
        write(tuning_dir, row(SMALL.shape, name, model), gpu=gpu, op=SELECT)
        forget()
        found = duel(SMALL, 2, DEVICE)
        assert (found and (found.config, found.tuned)) == (None if name == ONE_BLOCK else (name, model == gpu.name))


def test_the_special_plane_has_what_a_key_can_get_wrong_and_its_threshold_among_the_zeros():
    (scores,) = plane("special", 1, 16_000, 512, torch.device("cpu"))
    chosen = scores[reference.select_topk(scores, 512).long()]
    assert (scores.isnan().any(), scores.isposinf().any(), (scores < -0.5).any()) == (True, True, True)
    assert set(chosen.view(torch.int32).tolist()) == {1, 0, -(2**31)}
    assert (scores == 0).sum() > (chosen == 0).sum()
