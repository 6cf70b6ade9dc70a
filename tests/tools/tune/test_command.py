"""`sparsemesh tune` on the MoE layer: what it is told to tune, and one real run."""

import json

import pytest
import torch
from moe_cases import KERNEL_DEVICE, check, make_case
from transformers import DeepseekV3Config, GptOssConfig, LlamaConfig, MixtralConfig, Qwen3VLMoeConfig
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.core.devices import gpu_of
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.layers import NAMED, model_layers
from sparsemesh.tools.tune.sweep import parse_counts


def tune(*arguments):
    return CliRunner().invoke(app, ["tune", *map(str, arguments)])


def test_a_tuned_layer_runs_on_its_rows_and_a_second_run_keeps_them(tuning_dir):
    result = tune("--shape", "32,32,2,1", "--tokens", 2, "--json")
    assert result.exit_code == 0, result.stderr
    rows = json.loads(result.stdout)["rows"]
    for op, row in zip((FORWARD, BACKWARD), rows, strict=True):
        choice = op.choose(Layer(32, 32, 2, 1).shape(2), gpu_of(torch.device(KERNEL_DEVICE)))
        assert (row["op"], row["status"], row["config"]) == (op.name, "tuned", choice.name)
        assert choice.source.startswith(str(tuning_dir))
        assert all(times.keys() == {"even", "skewed"} for times in row["ms"].values())
    check(make_case(60, 32, 32, 2, 1))
    again = tune("--shape", "32,32,2,1", "--tokens", 2, "--only", "backward")
    assert ("kept" in again.stdout, "moe_forward" in again.stdout) == (True, False)


def test_the_selector_is_tuned_at_powers_of_two_and_within_its_limit(tuning_dir):
    result = tune("--select", 8, "--scores", "300,400", "--tokens", "2,1073741824")
    assert (result.exit_code, result.stdout.count("ms, levels")) == (0, 1), result.stderr
    choice = SELECT.choose(SelectShape(3, 512, 8), gpu_of(torch.device(KERNEL_DEVICE)))
    assert (choice.source.startswith(str(tuning_dir)), choice.name in result.stdout) == (True, True)
    assert choice.row["shape"] == {"rows": 2, "scores": 512, "k": 8}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--select 0", "--select must be from 1"),
        ("--select 600 --scores 512", "the largest of --scores, 512"),
        ("--select 8 --scores many", "--scores must be positive counts"),
        ("--select 8 --scores 1048576 --tokens 512", "over 2**28 scores"),
        ("--workload small --scores 4096", "--scores needs a --select"),
        ("", "say what to tune"),
        ("--workload qwen", "qwen3-235b"),
        ("--shape 2048x768", "H,I,E,K"),
        ("--shape 2048,768,0,0", "positive"),
        ("--shape 2048,768,8,128", "K must be from 1 to E"),
        ("--shape 2047,768,8,2", "multiples of 8"),
        ("--workload small --tokens 64..1", "--tokens"),
        ("--workload small --tokens 0", "--tokens"),
        ("--workload olmoe --tokens 1073741824", "134217728 or fewer"),
        ("--model /no/such/folder", "--model"),
        ("--workload small --output-dir /dev/null/tables", "cannot write the tuning table /dev/null/tables/"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = tune(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.usefixtures("plain_cpu")
def test_it_says_that_it_needs_a_gpu():
    result = tune("--workload", "small")
    assert (result.exit_code, "needs an NVIDIA GPU" in result.stderr) == (2, True)


def test_token_counts():
    assert parse_counts("1..32768", "--tokens") == tuple(2**n for n in range(16))
    assert parse_counts("100, 3..20,6", "--tokens") == (3, 6, 12, 20, 100)


def test_a_models_layers_come_from_its_config_alone(tmp_path):
    def layers(config):
        config.save_pretrained(tmp_path)
        return model_layers(str(tmp_path))

    assert layers(MixtralConfig(num_hidden_layers=2)) == [NAMED["mixtral"]]
    assert layers(DeepseekV3Config(num_hidden_layers=5)) == [Layer(7168, 2048, 256, 8)]
    quantized = GptOssConfig(num_hidden_layers=2, num_local_experts=32, quantization_config={"quant_method": "mxfp4"})
    assert layers(quantized) == [NAMED["gpt-oss-20b"]]
    vision = Qwen3VLMoeConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1})
    assert [layer.experts for layer in layers(vision)] == [vision.text_config.num_experts]
    with pytest.raises(ValueError, match="has no experts"):
        layers(LlamaConfig(num_hidden_layers=1))
    with pytest.raises(ValueError, match="--model: cannot load"):
        layers(MixtralConfig(hidden_act="unheard of"))
