"""Running a script on each rank, as `torchrun` would."""

import atexit
import importlib._bootstrap
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import Any

from sparsemesh.sim.ranks.audit import GUARDED
from sparsemesh.sim.ranks.patches import Patches
from sparsemesh.sim.ranks.rank import Rank, this_rank
from sparsemesh.sim.ranks.state import Slot, item
from sparsemesh.sim.source import is_users


@dataclass
class _Ending:
    waits: list[Callable[[], object]] = field(default_factory=list)
    handlers: list[partial[object]] = field(default_factory=list)


class Script:
    """Each rank has its own `__main__`, and its own copy of the modules that lie in the script's folder or this one."""

    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        try:
            self._code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
        except OSError as error:
            raise ValueError(f"SCRIPT: cannot read {path} ({error.strerror}); give a Python file") from error
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"SCRIPT: {path} is not valid Python: {error}") from error
        self._folders = tuple(os.path.join(folder, "") for folder in (path.resolve().parent, Path.cwd()))
        self._endings: dict[Rank, _Ending] = defaultdict(_Ending)
        self._shared, self._is_guarded = set(sys.modules), False
        search_path = [str(path.resolve().parent), *sys.path]
        self.slots = [
            item(sys.modules, "__main__", lambda _: ModuleType("__main__")),
            item(vars(sys), "argv", lambda _: [str(path), *arguments]),
            item(vars(sys), "path", lambda _: list(search_path)),
            Slot(self._take_modules, sys.modules.update, lambda _: {}),
            # A rank can lose its turn in the middle of an import, with that module's lock in hand.
            item(vars(importlib._bootstrap), "_module_locks", lambda _: {}),
        ]

    def __call__(self) -> None:
        """Run it on this rank."""
        main = sys.modules["__main__"]
        main.__file__ = self._code.co_filename
        self._is_guarded = not this_rank().job.values
        self._guard(main)
        try:
            exec(self._code, vars(main))
        except SystemExit as end:
            if end.code not in (0, None):
                raise
        ending = self._endings[this_rank()]
        while ending.waits:
            ending.waits.pop()()
        while ending.handlers:
            ending.handlers.pop()()

    def keep_its_ending(self, patches: Patches) -> None:
        """A process ends after its threads and its `atexit` handlers. Left to ours, they would run outside the job."""

        def register(handler: Callable[..., Any], /, *args: Any, **options: Any) -> Callable[..., Any]:
            self._endings[this_rank()].handlers.append(partial(handler, *args, **options))
            return handler

        def unregister(handler: Callable[..., Any]) -> None:
            handlers = self._endings[this_rank()].handlers
            handlers[:] = [each for each in handlers if each.func != handler]

        def init(original: Callable[..., None], /, *args: Any, daemon: bool | None = None, **options: Any) -> None:
            """It would inherit being a daemon from the rank's thread."""
            original(*args, daemon=bool(daemon), **options)

        def start(original: Callable[..., None], thread: Thread) -> None:
            original(thread)
            if not thread.daemon:
                self._endings[this_rank()].waits.append(thread.join)

        def submit(original: Callable[..., Future[Any]], /, *args: Any, **options: Any) -> Future[Any]:
            future = original(*args, **options)
            self._endings[this_rank()].waits.append(partial(wait, [future]))
            return future

        patches.function([atexit], "register", register, is_users)
        patches.function([atexit], "unregister", unregister, is_users)
        patches.method(Thread, "__init__", init, is_users)
        patches.method(Thread, "start", start, is_users)
        patches.method(ThreadPoolExecutor, "submit", submit, is_users)

    def _take_modules(self) -> dict[str, ModuleType]:
        new = sys.modules.keys() - self._shared
        own = [name for name in new if self._is_local(sys.modules[name])]
        self._shared |= new.difference(own)
        return {name: self._guard(sys.modules.pop(name)) for name in own}

    def _guard(self, module: ModuleType) -> ModuleType:
        """Its objects outlive the run, and may have a `__del__`."""
        if self._is_guarded:
            vars(module)[GUARDED] = True
        return module

    def _is_local(self, module: ModuleType) -> bool:
        """Asks the module's namespace, since a lazy module would import something to answer for itself."""
        namespace = getattr(module, "__dict__", {})
        file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), "")
        return isinstance(file, str) and file.startswith(self._folders) and is_users(file)
