"""The files that a child process's command line may stand for."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from string import Template
from typing import Any

_READERS = {"cat", "df", "du", "grep", "head", "ls", "md5sum", "sha1sum", "sha256sum", "stat", "tail", "wc"}
"""None of their options writes."""
_SYSTEM = ("", "/bin", "/usr/bin")


def named_files(command: Sequence[Any], folder: Any, environment: Mapping[Any, Any] | None) -> Iterator[str]:
    """Each path that exists, by any reading of the arguments. There are none for a program that only reads."""
    program, *arguments = map(os.fsdecode, command)
    if _only_reads(program, arguments):
        return
    if _is_shell(program, arguments):  # The line's own program is run, and not changed.
        arguments[1] = re.sub(r"^ *[\w./-]+( |$)", "", arguments[1])
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in (environment or os.environ).items()}
    folder, words = os.fsdecode(folder or os.curdir), set[str]()
    for argument in arguments:
        _gather(argument, words)
        _gather(Template(argument).safe_substitute(variables), words)
    for word in sorted(words - {""}):
        pattern = re.sub(r"\{[^{}]*(,|\.\.)[^{}]*\}", "*", os.path.expanduser(word))
        for name in (word, *glob.iglob(pattern, root_dir=folder)):
            if os.path.lexists(path := os.path.join(folder, name)):
                yield path


def _is_shell(program: str, arguments: Sequence[str]) -> bool:
    return os.path.basename(program) in ("sh", "bash") and len(arguments) == 2 and arguments[0] == "-c"


def _only_reads(program: str, arguments: Sequence[str]) -> bool:
    if _is_shell(program, arguments) and re.fullmatch(r"[\w./][\w ./=*-]*", arguments[1]):
        program, *arguments = arguments[1].split()
    folder, name = os.path.split(program)
    subcommand = arguments[2:3] if "-C" in arguments[:1] else arguments[:1]
    return folder in _SYSTEM and (name in _READERS or (name == "git" and "rev-parse" in subcommand))


def _gather(text: str, words: set[str]) -> None:
    """An argument may be a path as it stands, an option with one, or a line for a shell or another interpreter."""
    if text in words:
        return
    words.add(text)
    words.update(re.findall(r"""[^\s;&|<>()='"`]+""", text))
    if option := re.match(r"[\w.-]+=|-(?![IL])\w", text):  # A compiler only reads from those two.
        _gather(text[option.end() :], words)
    lexer = shlex.shlex(text, posix=True, punctuation_chars="();<>|&`")
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError):  # A quote is left open.
        for word in lexer:
            _gather(word, words)
