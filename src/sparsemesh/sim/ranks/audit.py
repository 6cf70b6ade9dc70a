"""The one place that keeps a run without values from changing a file that was there before it.

Python announces each operation on a file before it happens, whichever function or library asks for it.
"""

import errno
import gc
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from sparsemesh.sim.ranks.commands import named_files
from sparsemesh.sim.source import calling_line

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_CHANGES_THROUGH_LINKS = {"os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"}
_CHANGES = {"os.remove", "os.rmdir", "shutil.rmtree"}
_COMMANDS = {"os.system", "subprocess.Popen", "os.posix_spawn", "os.exec"}
_EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect"}.union(
    _CHANGES, _CHANGES_THROUGH_LINKS, _COMMANDS
)
_NEW_PATH = "give a new path"
_NO_COMMAND = "a child process could change what its command names; leave the command out, or read the file in Python"
GUARDED = "__on_shapes_alone__"
"""The code of a module that has this name stays under guard after the run."""


class OldFileError(PermissionError):
    """A library that can live with a read-only disk lives with this too."""

    def __init__(self, path: str, flags: int = 0, cure: str = _NEW_PATH) -> None:
        super().__init__(
            errno.EACCES, f"{cure}, as a run on shapes alone changes nothing that was there before it", path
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


class Audit:
    """It knows what the run has made, so it takes for old whatever another process makes meanwhile."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note, self._made = note, set[str]()
        self.bystanders = set(threading.enumerate())

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise OldFileError if what Python is about to do would change an old file."""
        if event == "open":
            self._open(args[0], args[2])
        elif event in _COMMANDS:
            self._command(event, args)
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

    def _command(self, event: str, args: tuple[Any, ...]) -> None:
        """What another program does cannot be seen, so it may not be given anything old."""
        if event == "os.system":
            paths = named_files(["sh", "-c", args[0]], None, None)
        else:
            paths = named_files([args[0], *args[1][1:]], args[2] if event == "subprocess.Popen" else None, args[-1])
        for path in paths:
            if os.path.isfile(path) or os.path.isdir(path):
                self._change(located(path, follow=True), cure=_NO_COMMAND)
            if os.path.islink(path) and not located(path).startswith("/dev/"):
                self._change(located(path), cure=_NO_COMMAND)

    def _make(self, path: str) -> None:
        if not os.path.lexists(path):
            self._made.add(path)

    def is_old(self, path: str) -> bool:
        """Whether it is there, and the run has made neither it nor a folder that holds it."""
        folder = path
        while folder not in self._made and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        return folder not in self._made and os.path.lexists(path)

    def _change(self, path: str, flags: int = 0, cure: str = _NEW_PATH) -> None:
        if self.is_old(path):
            self.note(f"{calling_line()} would change files that were there before the run, and they stay as they were")
            raise OldFileError(path, flags, cure)


class Deferred:
    """A function that the run leaves to be called later. It is under guard then, and ends at what is refused."""

    def __init__(self, audit: Audit, function: Callable[..., object]) -> None:
        self._audit, self._function = audit, function

    def __call__(self, /, *args: Any, **options: Any) -> object:
        """Call it."""
        before, _deferred.audit = getattr(_deferred, "audit", None), self._audit
        try:
            with suppress(OldFileError):
                return self._function(*args, **options)
            return None
        finally:
            _deferred.audit = before

    # For `atexit.unregister`.
    def __eq__(self, other: object) -> bool:
        return other is self or self._function == other

    def __hash__(self) -> int:
        return hash(self._function)


_running: list[Audit] = []
_latest: list[Audit] = []
_deferred = threading.local()
_left_running: WeakKeyDictionary[threading.Thread, Audit] = WeakKeyDictionary()


def _in_charge() -> Audit | None:
    """That of the run which this thread is part of, or is finishing something for."""
    thread = threading.current_thread()
    if audit := getattr(_deferred, "audit", None) or _left_running.get(thread):
        return audit
    if _running and thread not in _running[0].bystanders:
        return _running[0]
    frame = sys._getframe().f_back
    while frame is not None and GUARDED not in frame.f_globals:
        frame = frame.f_back
    return None if frame is None else _latest[0]


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if _latest and event in _EVENTS and (audit := _in_charge()):
        audit.hear(event, args)


@cache
def _install() -> None:
    """Python has no way to take a hook out again."""
    sys.addaudithook(_hook)


@contextmanager
def protecting_old_files(note: Callable[[str], None]) -> Iterator[Audit]:
    """Raise OldFileError in place of each such change, on each thread that starts meanwhile, until it ends."""
    _install()
    _running[:] = _latest[:] = [audit := Audit(note)]
    try:
        yield audit
    finally:
        try:
            Deferred(audit, gc.collect)(1)  # What the ranks have dropped may have a `__del__`.
        finally:
            for thread in set(threading.enumerate()) - audit.bystanders:
                _left_running.setdefault(thread, audit)
            audit.note = lambda _: None  # It would keep the whole job alive.
            _running.clear()
