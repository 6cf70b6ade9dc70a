"""A run without values goes through a program's checkpointing, and leaves the real checkpoints as they are.

`audit` refuses every change to an old file. This lets the program go on as if it had been made.
"""

import atexit
import builtins
import importlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sparsemesh.sim.compute.shapes import needs_values
from sparsemesh.sim.errors import SimulationError
from sparsemesh.sim.ranks.audit import Audit, Deferred, OldFileError, located, protecting_old_files
from sparsemesh.sim.ranks.devices import has_all_values
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import this_rank
from sparsemesh.sim.source import calling_line, remoteness

_NATIVE_WRITERS = (
    ("torch._C", "PyTorchFileWriter", "__init__"),
    ("torch._C", "ScriptModule", "save"),
    ("torch._C", "ScriptFunction", "save"),
    ("tokenizers", "Tokenizer", "save"),
    ("safetensors.torch", None, "serialize_file"),
    ("safetensors.numpy", None, "serialize_file"),
    ("safetensors", None, "serialize_file"),
)
"""These open their second argument in C++ or Rust, which Python does not announce."""
_STILL_THERE = "it was not really removed, so give a new path"
_MOST_REMOVALS = 1000
"""Of one old file by one rank. A program that prunes after each save meets it again each time."""


def guard_checkpoints(patches: Patches, note: Callable[[str], None]) -> None:
    """Skip saving what has no values, and changing what is old."""
    from torch.distributed.checkpoint import state_dict_saver  # It takes a second.

    scratch = patches.enter_context(tempfile.TemporaryDirectory())
    audit = patches.enter_context(protecting_old_files(note))
    guard = _Guard(scratch, audit)
    _guard_endings(patches, audit)
    for module, kind, name in _NATIVE_WRITERS:
        if importlib.util.find_spec(module.partition(".")[0]):
            found = importlib.import_module(module)
            owner = getattr(found, kind) if kind else found
            patches.value(owner, name, _announcing(getattr(owner, name)))
    patches.function([torch], "save", partial(guard.save, torch.save))
    patches.function([state_dict_saver], "_save_state_dict", guard.skip_saving)
    for instead, owner, names in (
        (guard.open, builtins, ["open"]),
        (guard.open, io, ["open"]),
        (guard.open, os, ["open"]),
        (guard.remove, os, ["remove", "unlink", "rmdir"]),
        (guard.remove, shutil, ["rmtree"]),
        (guard.rename, os, ["rename", "replace"]),
        (guard.make_folder, os, ["mkdir"]),
        (guard.link, os, ["symlink", "link"]),
        (guard.label, os, ["chmod", "utime", "setxattr", "chflags"]),
    ):
        for name in filter(partial(hasattr, owner), names):
            patches.function([owner], name, partial(instead, getattr(owner, name)))


def _guard_endings(patches: Patches, audit: Audit) -> None:
    """These may be called long after the run."""
    register = atexit.register

    def finalize(
        init: Callable[..., None], self: object, obj: object, func: Callable[..., object], /, *args: Any, **options: Any
    ) -> None:
        init(self, obj, Deferred(audit, func), *args, **options)

    def at_exit(func: Callable[..., object], /, *args: Any, **options: Any) -> Callable[..., object]:
        register(Deferred(audit, func), *args, **options)
        return func

    patches.method(weakref.finalize, "__init__", finalize)
    # Python's and torch's own handlers serve the whole process.
    patches.function([atexit], "register", at_exit, lambda file: remoteness(file) < 2)


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _announcing(original: Callable[..., Any]) -> Callable[..., Any]:
    def announce(*args: Any, **options: Any) -> Any:
        for path in filter(_is_path, [*args[1:2], options.get("filename"), options.get("path")]):
            sys.audit("open", path, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return original(*args, **options)

    return announce


class _Guard:
    def __init__(self, scratch: str, audit: Audit) -> None:
        self._scratch, self._audit, self._has_skipped = scratch, audit, False
        self._copies: dict[str, str] = {}
        """For each old file that the program has written, the one that it writes and reads in its place."""
        self._removals: dict[str, Counter[int]] = {}
        """What the program believes that it has removed, and how often each rank has."""

    def save(self, original: Callable[..., None], obj: object, f: Any, *args: Any, **options: Any) -> None:
        """Bookkeeping is written, as it has values."""
        if not has_all_values(obj):
            if hasattr(f, "write"):
                this_rank().fail(needs_values("torch.save to write", "Give it a path in place of an open file."))
            self.skip_saving()
        elif hasattr(f, "write"):
            original(obj, f, *args, **options)
        else:
            self.open(lambda path: original(obj, path, *args, **options), f)

    def skip_saving(self, *_: Any, **__: Any) -> None:
        self._has_skipped = True
        this_rank().job.note(f"the checkpoint at {calling_line()} was not written, as there are no values")

    def open(self, original: Callable[..., Any], file: Any = None, *args: Any, **options: Any) -> Any:
        file = options.pop("path") if file is None else file  # What `os.open` calls it.
        file = self._in_place_of(file, options.get("dir_fd"))
        try:
            if options.get("dir_fd") is not None:  # Python's own announcement leaves the folder out.
                sys.audit("open", located(file, options["dir_fd"]), None, args[0] if args else options["flags"])
            return original(file, *args, **options)
        except OldFileError as error:
            source = None if error.flags & os.O_TRUNC or self._is_spared(error.filename) else error.filename
            return original(self._stand_in(error.filename, source), *args, **options)
        except FileExistsError:
            if not self._is_spared(old := located(file, options.get("dir_fd"))):
                raise
            if os.path.islink(old):
                raise OldFileError(old, cure=_STILL_THERE) from None
            os.remove(copy := self._stand_in(old, None))
            return original(copy, *args, **options)

    def label(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        """A copy is given its source's mode and times."""
        original(self._in_place_of(path, options.get("dir_fd")), *args, **options)

    def link(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **options: Any) -> None:
        try:
            original(src, dst, *args, **options)
        except FileExistsError:
            if self._is_spared(old := located(dst, options.get("dir_fd"))):
                raise OldFileError(old, cure=_STILL_THERE) from None
            raise

    def remove(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        try:
            original(path, *args, **options)
        except OldFileError as error:
            self._spare(error.filename)
        except FileNotFoundError:
            if not self._has_skipped:
                raise

    def rename(self, original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        """After a skipped save, a folder keeps its name, or it would pass for a finished checkpoint."""
        if self._has_skipped and not os.path.isfile(located(src, options.get("src_dir_fd"))):
            this_rank().job.note(f"nothing was renamed at {calling_line()}, as a checkpoint was not written")
            if os.path.lexists(source := located(src, options.get("src_dir_fd"))):
                self._spare(source)
            return
        try:
            original(src, dst, **options)
        except OldFileError as error:
            source = located(src, options.get("src_dir_fd"))
            if error.filename != source and os.path.isfile(source):
                self._stand_in(error.filename, source)
                os.remove(source)
            else:
                self._spare(source)

    def make_folder(self, original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        try:
            original(path, *args, **options)
        except FileExistsError:
            if not self._is_spared(located(path, options.get("dir_fd"))):
                raise

    def _spare(self, old: str) -> None:
        """It is still listed, so a loop that removes files until few are left would never end."""
        rank, removals = this_rank(), self._removals.setdefault(old, Counter())
        if (kept := {path: copy for path, copy in self._copies.items() if not _is_within(path, old)}) != self._copies:
            self._copies = kept
            removals.clear()
        removals[rank.number] += 1
        if removals[rank.number] > _MOST_REMOVALS:
            rank.fail(
                SimulationError(
                    f"{rank.name} keeps removing {old}, which stays, as a run on shapes alone changes nothing that "
                    f"was there before it\n  at {calling_line().quoted}\n  Give the program a new folder."
                )
            )

    def _is_spared(self, path: str) -> bool:
        return self._audit.is_old(path) and any(_is_within(path, spared) for spared in self._removals)

    def _in_place_of(self, file: Any, dir_fd: int | None) -> Any:
        return self._copies.get(located(file, dir_fd, follow=True), file) if self._copies and _is_path(file) else file

    def _stand_in(self, old: str, source: str | None) -> str:
        copy = os.path.join(tempfile.mkdtemp(dir=self._scratch), os.path.basename(old))
        self._copies[old] = shutil.copyfile(source or os.devnull, copy)
        return copy
