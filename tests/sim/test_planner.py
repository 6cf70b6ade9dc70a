"""`sparsemesh simulate plan`: its shortcuts against the full simulation, and its predictions against the H100."""

import gc
import json
import runpy
from pathlib import Path

import pytest
import torch
from families import skeleton
from sparse_models import build
from spread_models import needs_packed_shards
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.sim import load_topology
from sparsemesh.sim.planner import search
from sparsemesh.sim.planner.depth import Depths, depths_of
from sparsemesh.sim.planner.step import Prediction, Recipe, predict
from sparsemesh.trial.models import GRANITE, QWEN, TINY_QWEN, causal_skeleton, config_of
from sparsemesh.trial.split import Split

pytestmark = pytest.mark.usefixtures("plain_cpu")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SCRIPT = runpy.run_path(str(BENCHMARKS / "simulator_plan.py"))
H100 = load_topology("h100-2x8")


def plan(*arguments):
    return CliRunner().invoke(app, ["simulate", "plan", "--topology", "h100-8", *map(str, arguments)])


def test_on_one_gpu_it_predicts_the_trial_that_was_measured():
    trial = json.loads((BENCHMARKS / "results" / "trial-h100.json").read_text())
    sizes, measured = trial["plan"], trial["runs"]["sparsemesh"]
    batch = ("--batch-size", sizes["batch_size"], "--seq-len", sizes["seq_len"])
    (row,) = json.loads(plan("--model", GRANITE, "--ranks", 1, *batch, "--json").stdout)["splits"]
    assert row["tokens_per_second"] == pytest.approx(measured["tokens_per_second"], rel=0.1)
    assert row["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.02)


def test_the_kernels_that_it_is_held_against_add_up_to_their_steps():
    """The profiler lists some of them twice, and under names that change with our code."""
    result = json.loads((BENCHMARKS / "results" / "simulator-compute.json").read_text())
    assert result["profiles"]
    for profile in result["profiles"]:
        step = next(each for each in result["steps"] if each["model"] == profile["model"])
        assert sum(profile["families"].values()) == pytest.approx(step["ms"], rel=0.05)
        assert profile["families"]["experts"] == pytest.approx(profile["predicted_families"]["experts"], rel=0.15)


@needs_packed_shards
def test_lora_on_quantized_experts_rests_on_their_codes_and_the_adapters_state(caplog):
    # On some CPUs its import logs an exception. pytest would keep that, its frames, and so the unsharded weights.
    caplog.set_level("ERROR", "bitsandbytes")
    config = config_of(QWEN, num_hidden_layers=1, vocab_size=1024)
    recipe = Recipe(2, 64, lora=8, format="mxfp4")
    found = predict(Depths.whole(config), H100, Split(ep=2), recipe)
    codes = 128 * 3 * 2048 * 768 * (1 / 2 + 1 / 32)
    others = 2 * 2048 * (2 * 1024 + 2 * 4096 + 2 * 512 + 128)
    factors = 8 * (128 * (2048 + 1536 + 768 + 2048) + 4 * 2048 + 2 * 4096 + 2 * 512)
    assert found.resting_bytes == pytest.approx((codes + others + 3 * 2 * factors) / 2, rel=0.01)
    assert "must be one of" in plan("--model", TINY_QWEN, "--seq-len", 8, "--quantize", "int3").stderr


def test_fp8_activations_shorten_the_compute_and_need_their_formats(tmp_path):
    config_of(QWEN, num_hidden_layers=1, vocab_size=1024).save_pretrained(tmp_path)
    job = ("--model", tmp_path, "--ranks", 1, "--batch-size", 16, "--seq-len", 1024, "--lora", 8, "--quantize")
    without, rounded = (json.loads(plan(*job, "fp8", "--json", *more).stdout) for more in ([], ["--fp8"]))
    assert (without["fp8"], rounded["fp8"]) == (False, True)
    assert rounded["splits"][0]["compute_seconds"] < 0.95 * without["splits"][0]["compute_seconds"]
    assert "--fp8 needs --quantize fp8 or mxfp4" in plan(*job, "nf4", "--fp8").stderr


def test_it_leaves_nothing_frozen_for_the_exit_to_leak(request):
    request.addfinalizer(gc.freeze)
    assert plan("--model", TINY_QWEN, "--ranks", 1, "--seq-len", 8).exit_code == 0
    assert gc.get_freeze_count() == 0


def test_one_rank_stands_for_all_where_two_share_a_port():
    within, between = H100.levels
    levels = within.model_copy(update={"members": 2}), between.model_copy(update={"ports": 1})
    case = config_of(QWEN, num_hidden_layers=1, vocab_size=1024), H100.model_copy(update={"levels": levels})
    case += Split(cp=2, ep=2), Recipe(2, 4096, host_seconds=0), 1
    short, full = SCRIPT["by_shortcut"](*case), SCRIPT["in_full"](*case)
    assert short.seconds == pytest.approx(full.seconds, rel=0.02)
    assert short.exposed == pytest.approx(full.exposed, rel=0.03)
    assert full.exposed > full.seconds / 2
    assert not [note for note in short.notes if "NaN" in note]  # The ranks of cp compare their batches.
    assert short.peak_bytes == pytest.approx(full.peak_bytes, rel=0.01)


def test_two_shallow_models_and_one_pass_stand_for_a_deep_model_and_two():
    """The loss gives the host a lead, which lasts through the shallow models' backward but not the deep one's."""
    case = config_of(QWEN, num_hidden_layers=10, num_local_experts=16), H100, Split(), Recipe(2, 2048), 2
    short, full = SCRIPT["by_shortcut"](*case), SCRIPT["in_full"](*case)
    assert short.seconds == pytest.approx(full.seconds, rel=0.05)
    assert short.compute == pytest.approx(full.compute, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"num_hidden_layers": 9}, [9]),
        ({"num_hidden_layers": 16, "mlp_only_layers": [0, 1]}, [6, 7]),
        ({"num_hidden_layers": 17, "decoder_sparse_step": 3}, [5, 8]),
        ({"num_hidden_layers": 12, "mlp_only_layers": [11]}, [12]),
    ],
)
def test_the_shallow_models_add_up_to_the_deep_ones_parameters(changes, layers):
    def count(config):
        return AutoModelForCausalLM.from_config(config).num_parameters()

    with torch.device("meta"):
        depths = depths_of(model := AutoModelForCausalLM.from_config(config_of(TINY_QWEN, **changes)))
        assert [config.num_hidden_layers for config in depths.configs] == layers
        assert sum(weight * count(config) for config, weight in zip(*depths, strict=True)) == model.num_parameters()


def test_splits_take_the_fewest_passes_that_fit_and_those_that_cannot_come_last(monkeypatch):
    def predict(depths, topology, split, recipe, passes):
        resting = 2**30 * (70 if split.ep == 1 else 20)
        peak = resting + 2**24 * recipe.tokens_at_once(split, passes)
        return Prediction(split.ep + split.cp / 10, 1, 0, peak, resting, [])

    monkeypatch.setattr(search, "predict", predict)
    result = plan("--model", TINY_QWEN, "--ranks", 4, "--seq-len", 4096)
    rows = [row.split() for row in result.stdout.splitlines() if row.strip().endswith(("yes", "NO"))]
    found = [" ".join([*row[:4], row[-1]]) for row in rows]
    assert found == ["1 2 2 2 yes", "4 1 1 1 NO", "2 1 2 2 NO", "1 1 4 4 NO", "2 2 1 1 NO", "1 4 1 1 NO"]
    assert result.exit_code == 0
    result = plan("--model", TINY_QWEN, "--ranks", 4, "--seq-len", 4096, "--cp", 1)
    assert (result.exit_code, "no split fits; try --checkpointing" in result.stderr) == (1, True)
    result = plan("--model", TINY_QWEN, "--topology", "cube-4x4", "--seq-len", 64)
    assert (result.exit_code, "state alone are too large" in result.stderr) == (1, True)


def test_a_split_whose_experts_cannot_be_sharded_is_left_out():
    splits, left_out = search.find_splits(causal_skeleton(QWEN), 40, Recipe(40, 4096), None, 1)
    assert splits == [Split(dp=40)]
    assert any(reason.startswith("ep 8 leaves 5 ranks") for reason in left_out)


def test_a_split_that_cannot_be_simulated_is_left_out_and_the_others_are_ranked(tmp_path):
    AutoConfig.for_model("phimoe", num_hidden_layers=1).save_pretrained(tmp_path)  # Its router chooses with max.
    result = json.loads(plan("--model", tmp_path, "--ranks", 2, "--seq-len", 64, "--cp", 1, "--json").stdout)
    assert [(row["dp"], row["ep"]) for row in result["splits"]] == [(2, 1)]
    (reason,) = result["left_out"]
    assert reason.startswith("dp 1 x ep 2")
    assert "must choose with topk" in reason


def test_sparse_attention_is_planned_patched_in_linear_memory_and_across_cp(tmp_path):
    build("deepseek_v32", num_hidden_layers=1, first_k_dense_replace=0).config.save_pretrained(tmp_path)
    result = json.loads(plan("--model", tmp_path, "--ranks", 2, "--seq-len", 2**16, "--ep", 1, "--json").stdout)
    assert sorted(row["cp"] for row in result["splits"]) == [1, 2]
    assert max(row["peak_bytes"] for row in result["splits"]) < 2**32  # One byte for each pair of tokens.


def test_a_router_that_looks_its_experts_up_is_taken_to_be_even(tmp_path):
    """At this vocabulary its table is too large to keep values, and without a checkpoint they are all 0."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["hash_moe", "moe"]}
    AutoConfig.for_model("deepseek_v4", **layers).save_pretrained(tmp_path)
    result = json.loads(plan("--model", tmp_path, "--ranks", 2, "--seq-len", 64, "--ep", 2, "--json").stdout)
    assert (len(result["splits"]), result["left_out"]) == (1, [])


def test_a_model_that_keeps_its_routers_in_float32(tmp_path):
    AutoConfig.for_model("ernie4_5_moe", num_hidden_layers=2).save_pretrained(tmp_path)
    result = json.loads(plan("--model", tmp_path, "--ranks", 2, "--seq-len", 64, "--ep", 2, "--json").stdout)
    assert (len(result["splits"]), result["left_out"]) == (1, [])


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "glm4v_moe"])
def test_a_vision_language_model_is_planned_on_text(family, tmp_path):
    (model := skeleton(family)).config.save_pretrained(tmp_path)
    result = json.loads(plan("--model", tmp_path, "--ranks", 2, "--seq-len", 64, "--cp", 1, "--json").stdout)
    assert sorted(row["ep"] for row in result["splits"]) == [1, 2]
    assert (result["parameters"], result["left_out"]) == (model.num_parameters(), [])


@pytest.mark.parametrize("command", ["simulate plan --topology h100-8 --seq-len 64", "tune", "trial"])
def test_a_repositorys_code_is_never_offered(command, tmp_path, monkeypatch):
    config = {"model_type": "own_moe", "auto_map": {"AutoConfig": "configuration.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    result = CliRunner().invoke(app, [*command.split(), "--model", str(tmp_path)])
    assert (result.exit_code, "which is never run here" in " ".join(result.stderr.split())) == (2, True), result.output


def test_a_config_with_code_of_its_own_is_read_as_the_architecture_that_it_names(tmp_path):
    own = {"model_type": "own_moe", "architectures": ["Qwen3MoeForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config_of(TINY_QWEN).to_diff_dict() | own))
    assert causal_skeleton(str(tmp_path)).num_parameters() == causal_skeleton(TINY_QWEN).num_parameters()


def test_mistakes_get_a_message_and_no_traceback(tmp_path):
    config_of(TINY_QWEN, attention_dropout=0.1, num_hidden_layers=1).save_pretrained(tmp_path / "dropout")
    AutoConfig.for_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    mistakes = {
        "cannot load": ["--model", tmp_path],
        "no such folder": ["--model", tmp_path / "lost"],
        "has no experts": ["--model", tmp_path / "dense"],
        "has no dropout": ["--model", tmp_path / "dropout", "--cp", 8],
        "ranks must be from 1 to the 8": ["--ranks", 9],
        "does not divide the 8 ranks": ["--ep", 3],
        "give a multiple of 8": ["--batch-size", 3, "--cp", 1],
        "which is the limit": ["--seq-len", 2**30],
    }
    for message, arguments in mistakes.items():
        result = plan("--model", TINY_QWEN, "--seq-len", 64, *arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.output
