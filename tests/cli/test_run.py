"""`sparsemesh run`, with a child in the place of the process that it would become."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from adapted import base
from doc_commands import ROOT
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend
from typer.testing import CliRunner

from sparsemesh.cli import app

TELLING = """
import sys
print(sys.argv, __name__, __file__, sys.path, sys.flags.optimize, sys.stdout.write_through, sys.customized)
print({"torch", "transformers", "sparsemesh"} & set(sys.modules))
sys.exit(3) if "--help" in sys.argv else 1 / 0
"""
WATCHING = """
import os, runpy
os.environ["HF_HOME"] = "set by the script"
import huggingface_hub, torch
with torch.profiler.profile() as profile:
    runpy.run_module("trl.scripts.sft", run_name="__main__", alter_sys=True)
ours = [each.name() for each in profile.profiler.kineto_results.events() if each.name().startswith("sparsemesh::")]
print(huggingface_hub.constants.HF_HOME, sorted(ours))
"""


def python(*words, **options):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def run(monkeypatch, tmp_path, plain_cpu):
    ran = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda _, command, env: ran.append(python(*command[1:], env=env)))

    def run(*words, started_as=("sparsemesh",)):
        monkeypatch.setattr(sys, "orig_argv", [sys.executable, *started_as, "run", *words])
        monkeypatch.setattr(sys, "argv", ["sparsemesh", "run", *words])
        result = CliRunner().invoke(app, ["run", *words])
        assert result.exit_code == 0, result.output
        return ran.pop()

    return run


def test_the_target_cannot_tell_it_from_python(run, monkeypatch, tmp_path):
    for name in ("tools/__main__.py", "tools/train.py", "bare", "bare.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(TELLING)
    Path("tools/sitecustomize.py").write_text("import sys; sys.customized = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "tools"))
    awkward = "--help", "--", "-m", "two words", ""
    assert run("tools/train.py", *awkward) == python("tools/train.py", *awkward)
    assert run("tools.train", *awkward)[0] == 3
    for target in ("tools/train.py", "tools/", "bare", "missing.py"):
        assert run(target) == python(target)
    for words in (["tools.train"], ["tools"], ["missing"], ["-m", "bare"]):
        assert run(*words) == python("-m", words[-1])
    for options in (["-u", "-m"], ["-Oum"]):
        assert run("tools", started_as=[*options, "sparsemesh"]) == python(*options, "tools")


def test_trls_own_script_trains_on_our_experts_with_the_guides_config(run, monkeypatch):
    pytest.importorskip("trl", reason="needs the dev extra")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    (model := base()).save_pretrained("model")
    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(30)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    TokenizersBackend(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained("model")
    Path("data.jsonl").write_text(json.dumps({"text": "w3 w4 w5 w6 "}))
    Path("sft.yaml").write_text(re.search("# sft.yaml[^`]*", (ROOT / "docs/guide/fine-tune.md").read_text())[0])
    Path("watching.py").write_text(WATCHING)
    status, out, error = run(
        "watching.py", "--config", "sft.yaml", "--model_name_or_path", "model", "--max_steps", "1", "--use_cpu", "true"
    )
    assert status == 0, error
    home, _, operators = out.splitlines()[-1].partition(" [")
    assert (home, operators.count("backward")) == ("set by the script", model.config.num_hidden_layers)
    factors = load_file("adapter/adapter_model.safetensors")
    assert {bool(each.any()) for name, each in factors.items() if "experts" in name} == {True}
