"""Gives the quick interpreter to those workers of the gates and the tuner that come to interpret a kernel."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

from sparsemesh.tools.check.worker import _serve


class _AfterTriton:
    """A finder, because importing Triton at once would cost the many short-lived workers that never use it."""

    def find_spec(self, name, path, target=None):
        if name != "triton":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), import_module("quick_interpreter"))
        return spec


def serve(*arguments):
    if os.environ["TRITON_INTERPRET"] == "1":
        sys.meta_path.insert(0, _AfterTriton())
    _serve(*arguments)
