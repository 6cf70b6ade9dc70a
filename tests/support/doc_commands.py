"""Holding the commands in the docs to the real parsers and argument checks."""

import re
import shlex
from contextlib import suppress
from itertools import groupby, pairwise, takewhile
from pathlib import Path

import torch
from torch.distributed.run import get_args_parser
from typer.main import get_command
from typer.testing import CliRunner

from sparsemesh.cli import app
from sparsemesh.sim import load_topology

ROOT = Path(__file__).parents[2]
PROGRAM = get_command(app)
STAND_INS = {
    "train.py": "import torch, torch.distributed as d\nd.init_process_group()\nd.all_reduce(torch.ones(9).cuda())",
    "notes.txt": "A few words to learn. " * 20,
    "data.jsonl": '{"text": "A few words to learn."}\n' * 20,
}
_STARTS_OF_WORK = (
    "os.execve",
    "rich.progress.Progress.start",
    "sparsemesh.core.children.start",
    "sparsemesh.sim.engine.Engine.run",
    "torch.distributed.init_process_group",
)
_CHEAP = (["info"], ["simulate", "show"], ["simulate", "train.py"])


class _WorkBegan(BaseException):
    """The arguments were accepted. It is no Exception, since commands catch those."""


def _begin(*_, **__):
    raise _WorkBegan


def commands_in(script):
    """Each command's words, less any redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_between, words in groupby(lexer, lambda word: word in ("&", "&&", "|", "||", ";")):
            if not is_between:
                yield [word for before, word in pairwise(["", *words]) if ">" not in (before, word)]


def check_names(words):
    """For a command that is only mentioned, and so may be incomplete: its subcommands and options exist."""
    command = PROGRAM
    while words and not words[0].startswith(("-", "COMMAND")) and (known := getattr(command, "commands", None)):
        assert words[0] in known or "run" in known, f"there is no command {words[0]}"
        command, words = known.get(words[0]) or known["run"], words[1:]
    options = {"--help"}.union(*(parameter.opts for parameter in command.params))
    own = words[: words.index("--")] if "--" in words else words
    if not command.context_settings.get("allow_interspersed_args", True):
        own = list(takewhile(lambda word: word.startswith("-"), own))
    assert {word for word in own if word.startswith("--")} <= options, f"{command.name} lacks an option of {own}"


def _check_ours(words, model, patch):
    """Run a cheap command whole, and any other up to its first progress bar, child, simulation or process group."""
    words = [
        str(model) if before == "--model" and (word == "NAME_OR_DIR" or "/" in word) else word
        for before, word in pairwise(["", *words])
    ]
    for before, word in pairwise(words):
        if before == "--topology":
            load_topology(word)
    if not any(words[: len(cheap)] == cheap for cheap in _CHEAP):
        for start in _STARTS_OF_WORK:
            patch.setattr(start, _begin)
    with suppress(_WorkBegan):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        lacks_gpu = "needs an NVIDIA GPU" in result.stderr and not torch.cuda.is_available()
        assert result.exit_code == 0 or lacks_gpu, result.stderr


def _under_torchrun(words, patch):
    """Pose as its first rank, and give the words of what it starts."""
    job = get_args_parser().parse_args(words)
    here = int(job.nproc_per_node) if job.nproc_per_node.isdecimal() else 1
    size = here * int(job.nnodes.split(":")[-1])
    rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": here}
    for name, value in (rank | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.master_port or 29500}).items():
        patch.setenv(name, str(value))
    return [job.training_script, *job.training_script_args]


def check_command(words, model, monkeypatch):
    """In a folder that has the stand-ins. `model` stands in for the user's, and for any on huggingface.co."""
    while words and (words[0] == "export" or re.match(r"[A-Z_]+=", words[0])):
        (name, _, value), words = words[0].partition("="), words[1:]
        if re.fullmatch(r"SPARSEMESH_\w+_CONFIG", name):
            monkeypatch.setenv(name, value)
            result = CliRunner().invoke(app, ["info", "--json"])
            assert name in result.stdout, result.stderr or f"nothing reads {name}"
    for word in words:
        if re.fullmatch(r"(benchmarks|examples|src|tests)/.*\.py", word):
            assert (ROOT / word).is_file(), f"there is no {word}"
    with monkeypatch.context() as patch:
        match _under_torchrun(words[1:], patch) if words[:1] == ["torchrun"] else words:
            case ["sparsemesh" | ".venv/bin/sparsemesh", *arguments] | ["python", "-m", "sparsemesh", *arguments]:
                _check_ours(arguments, model, patch)
            case ["accelerate", "launch", *rest]:
                _check_ours(rest[rest.index("sparsemesh") + 1 :], model, patch)
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text(), f"there is no target {target}"
