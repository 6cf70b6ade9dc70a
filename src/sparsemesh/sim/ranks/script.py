"""Running a script on each rank, as `torchrun` would."""

import importlib._bootstrap
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from sparsemesh.sim.ranks.state import Slot, item
from sparsemesh.sim.source import is_users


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
        self._shared = set(sys.modules)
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
        exec(self._code, vars(main))

    def _take_modules(self) -> dict[str, ModuleType]:
        new = sys.modules.keys() - self._shared
        own = [name for name in new if self._is_local(sys.modules[name])]
        self._shared |= new.difference(own)
        return {name: sys.modules.pop(name) for name in own}

    def _is_local(self, module: ModuleType) -> bool:
        """Asks the module's namespace, since a lazy module would import something to answer for itself."""
        namespace = getattr(module, "__dict__", {})
        file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), "")
        return isinstance(file, str) and file.startswith(self._folders) and is_users(file)
