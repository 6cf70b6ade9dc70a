"""The one place that keeps a run without values from changing a file that was there before it.

Python announces each operation on a file before it happens, whichever function or library asks for it.
"""

import errno
import glob
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from sparsemesh.sim.source import calling_line

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_CHANGES_THROUGH_LINKS = {"os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"}
_CHANGES = {"os.remove", "os.rmdir", "shutil.rmtree"}
_COMMANDS = {"os.system": 0, "subprocess.Popen": 1, "os.posix_spawn": 1, "os.exec": 1}
"""Where each event has its command line."""
_EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect"}.union(
    _CHANGES, _CHANGES_THROUGH_LINKS, _COMMANDS
)


class OldFileError(PermissionError):
    """A library that can live with a read-only disk lives with this too."""

    def __init__(self, path: str, flags: int = 0) -> None:
        super().__init__(
            errno.EACCES, "give a new path, as a run on shapes alone changes nothing that was there before it", path
        )
        self.flags = flags


def located(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str:
    """The one name of a folder's entry, or if it is a link and `follow` is set, of what that leads to."""
    if isinstance(path, int):
        return os.path.realpath(f"/dev/fd/{path}")
    whole = os.path.join("" if dir_fd is None or dir_fd < 0 else f"/dev/fd/{dir_fd}", os.fsdecode(path))
    folder, name = os.path.split(whole)
    if follow or name in ("", ".", ".."):
        return os.path.realpath(whole)
    return os.path.join(os.path.realpath(folder), name)


class _Audit:
    """It knows what the run has made, so it takes for old whatever another process makes meanwhile."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._made = note, set[str]()
        self.bystanders = set(threading.enumerate())

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            self._open(args[0], args[2])
        elif event in _COMMANDS:
            self._command(args[_COMMANDS[event]], args[2] if event == "subprocess.Popen" else None)
        elif event in _CHANGES:
            self._change(located(args[0], *args[1:2]))
        elif event in _CHANGES_THROUGH_LINKS:
            dir_fd = args[-1] if event in ("os.chmod", "os.chown", "os.utime") else None
            self._change(located(args[0], dir_fd, follow=True))
        elif event in ("os.rename", "os.link"):  # A second name would pass an old file off as new.
            self._change(located(args[0], args[2], follow=event == "os.link"))
            self._change(target := located(args[1], args[3]))
            self._make(target)
        elif event in ("os.mkdir", "os.symlink"):
            self._make(located(args[event == "os.symlink"], args[2]))
        elif not re.search(r"^:memory:$|^$|mode=(ro|memory)\b", name := os.fsdecode(args[0])):
            self._open(name.removeprefix("file:").partition("?")[0], os.O_RDWR | os.O_CREAT)

    def _open(self, file: Any, flags: int) -> None:
        if isinstance(file, int) or not flags & (_WRITING | os.O_CREAT):
            return
        path = located(file, follow=not flags & os.O_EXCL)
        self._make(path)
        # An exclusive open fails by itself, and devices and pipes hold nothing to lose.
        is_file = os.path.lexists(path) and stat.S_ISREG(os.lstat(path).st_mode)
        if is_file and flags & _WRITING and not flags & os.O_EXCL and not re.match("/dev/std", os.fsdecode(file)):
            self._change(path, flags)

    def _command(self, line: Any, folder: Any) -> None:
        """What another program does cannot be seen, so it may not be given anything old."""
        words = [line] if isinstance(line, str | bytes | os.PathLike) else line
        for word in re.findall(r"""[^\s;&|<>()='"`]+""", " ".join(map(os.fsdecode, words)))[1:]:
            for found in glob.iglob(os.path.expanduser(os.path.expandvars(word)), root_dir=folder):
                path = located(os.path.join(os.fsdecode(folder or ""), found), follow=True)
                if os.path.isfile(path) or os.path.isdir(path):
                    self._change(path)

    def _make(self, path: str) -> None:
        if not os.path.lexists(path):
            self._made.add(path)

    def _change(self, path: str, flags: int = 0) -> None:
        folder = path
        while folder not in self._made and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        if folder not in self._made and os.path.lexists(path):
            self._note(
                f"{calling_line()} would change files that were there before the run, and they stay as they were"
            )
            raise OldFileError(path, flags)


_audits: list[_Audit] = []


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if _audits and event in _EVENTS and threading.current_thread() not in _audits[0].bystanders:
        _audits[0].hear(event, args)


@cache
def _install() -> None:
    """Python has no way to take a hook out again."""
    sys.addaudithook(_hook)


@contextmanager
def protecting_old_files(note: Callable[[str], None]) -> Iterator[None]:
    """Raise OldFileError in place of each such change, on the threads that start from now on."""
    _install()
    _audits.append(_Audit(note))
    try:
        yield
    finally:
        _audits.clear()
