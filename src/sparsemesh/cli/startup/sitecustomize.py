"""Python imports this as it starts. It has `sparsemesh.hf` imported as soon as transformers' models are.

Nothing is imported any earlier than the program would, since torch, transformers and the hub's client read their
environment variables as they load. The program's children start here too, and may be other releases of Python.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _AfterTransformers:
    """A finder that leaves the finding to the others. It waits until none of transformers' modules is half loaded."""

    def __init__(self) -> None:
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._is_busy or not name.startswith("transformers."):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and getattr(spec.loader, "name", None) == name:  # No other module shares this loader.
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._load(load, module)
        found: ModuleSpec | None = spec
        return found

    def _load(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        was_busy, self._is_busy = self._is_busy, True
        try:
            load(module)
        finally:
            self._is_busy = was_busy
        if not was_busy and "transformers.modeling_utils" in sys.modules:
            self._is_busy = True  # For good: an import that is under way may be walking `sys.meta_path`.
            from importlib.util import find_spec

            if find_spec("sparsemesh"):
                import sparsemesh.hf  # noqa: F401


def _step_aside() -> None:
    """Leave `sys.path` as it would be without us, and run the `sitecustomize` that this one hides."""
    folder, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTransformers())
    _step_aside()
