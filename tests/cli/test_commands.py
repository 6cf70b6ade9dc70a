"""What all commands have in common, and `info`."""

import json
import re
import sys
from io import BytesIO, TextIOWrapper

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh.cli import app, info, main, tune
from sparsemesh.sim.mesh.files import load_topology, to_yaml
from sparsemesh.tools.op import OpTools
from sparsemesh.tools.tune.search import Search
from sparsemesh.tools.tune.sweep import Sweep
from sparsemesh.tuning.lookup import Op


@pytest.mark.parametrize(
    "command",
    [
        *("trial", "info", "tune", "check", "check moe", "check select", "check collectives", "bench select"),
        *("bench moe", "bench model", "bench collectives", "simulate run", "simulate fit", "simulate show"),
    ],
)
def test_help_has_an_example_and_json(command):
    text = " ".join(CliRunner().invoke(app, [*command.split(), "--help"]).stdout.split())
    assert f"Example: sparsemesh {command.removesuffix(' run')}" in text
    assert "--json" in text


@pytest.mark.usefixtures("plain_cpu")
def test_info_names_the_paths():
    paths = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["fused_moe"]
    assert paths["cpu"]["bfloat16"].startswith("plain PyTorch")
    assert ("cuda:0" in paths) == torch.cuda.is_available()
    assert paths["cpu"]["bfloat16"] in CliRunner().invoke(app, ["info"]).stdout


def test_an_unknown_workload_lists_the_known_ones():
    result = CliRunner().invoke(app, ["bench", "moe", "--workload", "qwen"])
    assert (result.exit_code, "qwen3-30b" in result.stderr) == (2, True)


def _forward_choice(*arguments):
    result = CliRunner().invoke(app, ["info", "--workload", "qwen3-30b", "--json", *arguments])
    return json.loads(result.stdout)["workload"]["choices"][0]


def test_info_shows_the_choice_and_its_source(monkeypatch):
    training, decoding = _forward_choice(), _forward_choice("--tokens", "1")
    assert training["config"]["up"]["block_m"] > decoding["config"]["up"]["block_m"]
    if "H100" in training["card"]:
        assert training["source"].endswith("moe_forward-sm_90.json")
        assert training["row"]["shape"]["rows"] == 8192 * 8
    assert training["source"] in CliRunner().invoke(app, ["info", "--workload", "qwen3-30b"]).stdout

    monkeypatch.setenv("SPARSEMESH_MOE_FWD_CONFIG", json.dumps(decoding["config"]))
    forced = _forward_choice()
    assert (forced["config"], forced["source"]) == (decoding["config"], "SPARSEMESH_MOE_FWD_CONFIG")


@pytest.mark.parametrize("options", ["--format int4", "--format bfloat16", "--format mxfp4 --fp8"])
def test_info_looks_up_the_shapes_that_tune_writes_rows_for(monkeypatch, options):
    options, jobs, asked, choose = f"--workload gpt-oss-20b --tokens 16 {options}", [], set(), Op.choose
    monkeypatch.setattr(Search, "run", lambda search, given: jobs.extend(given))
    monkeypatch.setattr(tune, "Sweep", lambda tokens, backward, interpreted: Sweep(tokens, backward, False))
    assert CliRunner().invoke(app, f"tune {options}").exit_code == 0
    monkeypatch.setattr(Op, "choose", lambda op, shape, gpu: asked.add((op.name, shape)) or choose(op, shape, gpu))
    assert json.loads(CliRunner().invoke(app, f"info {options} --json").stdout)["workload"]["layer"] == str(jobs[0])
    assert asked == {(job.probe.op.name, *job.shapes) for job in jobs}


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.skipif(torch.cuda.is_available(), reason="it names an H100's configs")
def test_info_shows_a_formats_own_row_and_the_configs_for_fp8():
    assert _forward_choice("--format", "nf4")["row"]["shape"]["format"] == "nf4"
    printed = CliRunner().invoke(app, "info --workload qwen3-30b --format fp8 --fp8").stdout
    assert "K=8 bfloat16 fp8 with FP8 activations" in printed
    assert len(re.findall(r"H100.*: hopper-fp8-", printed)) == 2


@pytest.mark.parametrize("options", ["--format int3", "--format=", "--fp8", "--format nf4 --fp8"])
def test_info_refuses_a_format_as_tune_does(options):
    shown, tuned = (CliRunner().invoke(app, f"{each} --workload olmoe {options}") for each in ("info", "tune"))
    assert (shown.exit_code, shown.stderr) == (2, tuned.stderr)
    assert "--format" in shown.stderr


@pytest.mark.parametrize("option", ["--tokens 1", "--format fp8", "--fp8"])
def test_infos_options_need_a_workload(option):
    result = CliRunner().invoke(app, f"info {option}")
    assert (result.exit_code, result.stderr) == (2, f"Error: {option.split()[0]} needs a --workload\n")


def test_info_refuses_the_options_of_another_op(monkeypatch):
    monkeypatch.setitem(info._PROBLEMS, "toys", OpTools())
    result = CliRunner().invoke(app, "info --workload toys --fp8")
    assert (result.exit_code, "--fp8 is not for --workload toys; leave it out" in result.stderr) == (2, True)


def test_info_names_a_damaged_table(tuning_dir):
    for target in ("sm_80", "sm_90", "sm_100"):
        (tuning_dir / f"moe_backward-{target}.json").write_text("{")
    result = CliRunner().invoke(app, ["info"])
    assert (result.exit_code, str(tuning_dir / "moe_backward-sm_") in result.stderr) == (2, True)


def test_info_names_a_table_that_is_never_read(tuning_dir):
    for name in ("moe_forward-sm_90 (1).json", "select-sm_90.json.txt", "select-sm_75.json", ".select-sm_90.json.lock"):
        (tuning_dir / name).touch()
    warned = re.findall(r"([^/]*) is never read", CliRunner().invoke(app, ["info"]).stderr)
    assert warned == ["moe_forward-sm_90 (1).json", "select-sm_90.json.txt"]


def test_a_locale_that_lacks_a_letter_does_not_end_a_command(tmp_path, monkeypatch):
    (path := tmp_path / "ours.yaml").write_text(to_yaml(load_topology("h100-8")) + "note: 東京", encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["sparsemesh", "simulate", "show", str(path)])
    monkeypatch.setattr(sys, "stdout", TextIOWrapper(printed := BytesIO(), encoding="latin-1"))
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"note: \u6771\u4eac" in printed.getvalue()
