"""What the transformers examples share: their options, a tiny model that needs no download, and a text to learn."""

import atexit
import shutil
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, TokenizersBackend

TINY = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.1,
}  # fmt: skip


def scratch_folder() -> str:
    """A folder that lasts until the program ends."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def tiny_model(model_type: str, **sizes: Any) -> str:
    """A folder with random weights, the same each time, and a tokenizer of bytes."""
    folder = scratch_folder()
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | sizes)
    config.save_pretrained(folder)
    # Every rank needs its own copy, and a model's `save_pretrained` writes on rank 0 only.
    save_file(AutoModelForCausalLM.from_config(config).state_dict(), f"{folder}/model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(use_regex=False), decoders.ByteLevel()
    TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def positive(text: str) -> int:
    """The type of a count."""
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def known_model(name: str) -> str:
    """The type of `--model`."""
    try:
        PreTrainedConfig.get_config_dict(name)[0]["model_type"]
    except (OSError, KeyError) as error:
        raise ArgumentTypeError(
            f"cannot load {name!r}; give a model's folder, or its name on huggingface.co"
        ) from error
    return name


def text_in(path: str) -> str:
    """The type of `--text`."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ArgumentTypeError(f"cannot read {path} ({error}); give a text file in UTF-8") from error
    if "\0" in text:
        raise ArgumentTypeError(f"{path} has zero bytes; give a text file in UTF-8")
    return text


def has_experts(name: str) -> bool:
    """Told from the config, before any weights are fetched."""
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    return any(type(module).__name__.endswith("Experts") for module in model.modules())


def parser_for(description: str) -> ArgumentParser:
    """With the option that all have."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=known_model, metavar="NAME_OR_DIR", help="default: a tiny random one")
    return parser


def training_options(description: str, arguments: list[str] | None) -> Namespace:
    """The command line, with `dataset` and the `settings` of `TrainingArguments` that follow from it."""
    parser = parser_for(description)
    parser.add_argument("--experts", default="sparsemesh", choices=["sparsemesh", "grouped_mm", "eager"])
    parser.add_argument("--text", type=text_in, metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--seq-len", type=positive, default=64)
    parser.add_argument("--save", type=Path, metavar="DIR", help="a new folder for the result; default: keep nothing")
    options = parser.parse_args(arguments)
    if options.save and (options.save.is_file() or any(options.save.glob("*"))):
        parser.error(f"--save: {options.save} is in use; give a new or empty folder")
    learning_rate = 2e-5 if options.model else 3e-3
    options.model = options.model or tiny_model("qwen3_moe", num_experts=8, head_dim=16)
    try:
        if not has_experts(options.model):
            parser.error(f"--model: {options.model!r} has no experts; give a MoE model")
        text = "\n".join(topics[name] for name in sorted(topics)) if options.text is None else options.text
        tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
    except (OSError, ValueError) as error:
        parser.error(f"--model: cannot load {options.model!r} ({error})")
    if not 2 <= options.seq_len <= len(tokens):
        parser.error(f"--seq-len must be from 2 to the text's {len(tokens)} tokens, got {options.seq_len}")
    options.dataset = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.seq_len, options.seq_len)]
    on_gpu = torch.cuda.is_available()
    options.settings = {
        "output_dir": options.save or scratch_folder(), "max_steps": options.steps, "learning_rate": learning_rate,
        "per_device_train_batch_size": 1, "logging_steps": 1, "save_strategy": "no",
        "use_cpu": not on_gpu, "bf16": on_gpu and torch.cuda.is_bf16_supported(),
    }  # fmt: skip
    return options
