"""Running the programs in the docs as they stand, on tiny models in folders that have the real ones' names."""

import json
import os
import re
import runpy
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import shipped
import torch
from forked import torchrun
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend, TrainingArguments

from sparsemesh.hf.compiled import backend

MODELS = {
    "Qwen/Qwen3-30B-A3B": (shipped.plain, "fp8-in-32"),
    "qwen3-30b": (shipped.plain, "fp8-in-32"),
    "Qwen/Qwen3-30B-A3B-FP8": (shipped.checkpoint, "qwen3-fp8"),
    "openai/gpt-oss-20b": (shipped.checkpoint, "gpt-oss"),
    "deepseek-v4": (shipped.checkpoint, "deepseek-v4"),
}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORDS = ["<pad>", "<unknown>", "<end>", "A", "few", "words", "to", "learn", "."]


def _tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return TokenizersBackend(tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=template)


def _lay_out(code, granite):
    """transformers takes a folder of a model's name before it asks the hub."""
    for name in (name for name in (*MODELS, GRANITE) if f'"{name}"' in code and not Path(name).exists()):
        Path(name).mkdir(parents=True)
        for file in (granite if name == GRANITE else MODELS[name][0](MODELS[name][1])).iterdir():
            Path(name, file.name).symlink_to(file)
        _tokenizer().save_pretrained(name)
    Path("data.jsonl").write_text("".join(json.dumps({"text": " ".join(WORDS[at:])}) + "\n" for at in range(3, 7)))


def _on_the_cpu(settings, original=TrainingArguments.__post_init__):
    """The one change that the guide asks for without a GPU."""
    settings.use_cpu = True
    original(settings)


def _run(file, names):
    with ExitStack() as stack:
        # Trainer leaves its settings in the environment, TRL reports to the hub, and datasets would keep its files.
        # On a GPU, transformers would fetch kernels from the hub.
        stack.enter_context(mock.patch.dict(os.environ, CI="1", USE_HUB_KERNELS="0"))
        if "datasets" in file.read_text():
            stack.enter_context(mock.patch("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute()))
            stack.enter_context(mock.patch("datasets.config.HF_HUB_OFFLINE", True))
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch.object(TrainingArguments, "__post_init__", _on_the_cpu))
            stack.enter_context(mock.patch.object(backend, "lower", lambda graph, *_, **__: graph))  # Inductor is slow.
        runpy.run_path(str(file), names, "snippet")


def run_program(code, name, model):
    """In the current folder. `model` is Granite's stand-in. A first line such as `# torchrun ...` gives the ranks."""
    _lay_out(code, model)
    (file := Path(name).absolute()).write_text(code, encoding="utf-8")  # Triton reads a kernel's source from its file.
    names = {"name_or_dir": model, "folder": Path("saved").absolute()}
    if not (launcher := re.match(r"# torchrun --nproc-per-node (\d+)", code)):
        _run(file, names)
    elif torch.cuda.is_available():
        pytest.skip("a process that has used a GPU cannot fork")
    else:
        torchrun(int(launcher[1]), _run, file, names)
