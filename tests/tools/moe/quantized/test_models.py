"""Quantized transformers models in `bench model` and `tune`."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.tools.bench import timing
from sparsemesh.tools.moe.commands import tuning_jobs
from sparsemesh.tools.moe.model import quantized, subject
from sparsemesh.tools.moe.model.report import quantized_step_tables
from sparsemesh.tools.moe.quantized.weights import random_weight
from sparsemesh.tools.tune.sweep import Sweep
from sparsemesh.trial.models import GPT_OSS, TINY_QWEN, config_of, empty_model
from sparsemesh.trial.packed import fill_packed

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore::FutureWarning")]
SMALL_GPT_OSS = {
    "vocab_size": 64, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "num_local_experts": 4,
}  # fmt: skip
STEP = "bench model --lora 4 --batch-size 2 --seq-len 16 --json"
QWEN_STEP = f"{STEP} --model qwen3-tiny --layers 1 --format nf4"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(timing, "TURN_MS", 0.1)
    return lambda command: CliRunner().invoke(app, command)


def record_of(result):
    (workload,) = json.loads(result.stdout)["workloads"].values()
    return workload["implementations"]["sparsemesh"]


@pytest.mark.parametrize(("factors", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_step_trains_an_adapter_on_packed_experts(bench, tmp_path, factors, size):
    config_of(GPT_OSS, **SMALL_GPT_OSS, quantization_config={"quant_method": "mxfp4"}).save_pretrained(tmp_path)
    result = bench(f"{STEP} --model {tmp_path} --format mxfp4 --factors {factors}")
    assert result.exit_code == 0, result.output
    record = record_of(result)
    assert record["expert_bytes"] == 4 * 3 * 96 * 160 * 17 // 32
    assert record["adapter_bytes"] == size * 4 * (4 * (2 * 96 + 3 * 160) + 4 * 96 + 2 * 32 + 2 * 16)
    assert "time" in record
    assert (
        f"2 x 16 tokens, eager attention, LoRA of rank 4 in {factors}"
        in quantized_step_tables(json.loads(result.stdout))[0].title
    )


@pytest.mark.parametrize(("factor", "named", "reason"), [(-1, "lora", "does not fall"), (0, "experts", "no gradient")])
def test_a_step_that_does_not_learn_is_not_timed(bench, monkeypatch, factor, named, reason):
    learner = subject.Subject.learner.func

    def planting(self):
        for name, parameter in (adapted := learner(self)).named_parameters():
            if parameter.requires_grad and named in name:
                parameter.register_hook(lambda grad: grad * factor)
        return adapted

    monkeypatch.setattr(subject.Subject.learner, "func", planting)
    result = bench(QWEN_STEP)
    assert (result.exit_code, reason in result.stderr, "time" in record_of(result)) == (1, True, False), result.stderr


@pytest.mark.usefixtures("dirty_memory")
def test_the_experts_never_exist_in_16_bits_and_the_chunked_loss_is_the_models(monkeypatch):
    class Watching(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.is_floating_point() and not made.is_meta:
                self.largest = max(self.largest, made.numel())
            return made

    with Watching() as watch:
        shell, cpu = empty_model(config_of(GPT_OSS, **SMALL_GPT_OSS), torch.bfloat16), torch.device("cpu")
        made = fill_packed(shell, cpu, lambda shape: random_weight(shape, "int4", cpu, 0))
    assert watch.largest == 64 * 96 < experts_of(made)[0].down_proj.numel() * 8
    monkeypatch.setattr(quantized, "_LOSS_TOKENS", 7)
    tokens = torch.arange(40).view(2, 20)
    torch.testing.assert_close(quantized.chunked_loss(made, tokens), made(input_ids=tokens, labels=tokens).loss)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench model --model qwen3-tiny --format nf4", "needs --lora"),
        (f"{STEP} --model qwen3-tiny --format int3", "--format must be one of"),
        (f"{STEP} --model qwen3-tiny --factors bfloat16", "need a --format"),
        (f"{QWEN_STEP} --attention unheard_of", "attn_implementation"),
        (f"{QWEN_STEP} --job step", "not for --format"),
    ],
)
def test_a_mistake_is_named(bench, command, message):
    result = bench(command)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("settings", "option", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, None, ("fp8", 32)),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, None, ("mxfp4", None)),
        ({"quant_method": "sparsemesh", "format": "nf4"}, None, ("nf4", None)),
        ({"quant_method": "gptq"}, None, ("", None)),
        ({"quant_method": "mxfp4"}, ["bfloat16"], ("", None)),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, ["int4"], ("int4", None)),
    ],
)
def test_tune_takes_a_checkpoints_format_unless_it_is_given_one(tmp_path, capsys, settings, option, expected):
    config_of(TINY_QWEN, quantization_config=settings).save_pretrained(tmp_path)
    (job,) = tuning_jobs(Sweep((1,), (False,), False), [str(tmp_path)], format=option)
    assert (job.layer.format, job.layer.block) == expected
    assert ("tuned in bfloat16" in capsys.readouterr().err) == (settings["quant_method"] == "gptq")
