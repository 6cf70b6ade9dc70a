"""Gives the tests' short cuts to the children of `sparsemesh.core.children`: workers of the tools, and ranks."""

import gc
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

import quick_python

from sparsemesh.core.children import _live


class _AfterTriton:
    """A finder, because importing Triton at once would cost the many short-lived children that never use it."""

    def __init__(self, interprets):
        self.interprets = interprets

    def find_spec(self, name, path, target=None):
        if name != "triton":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), self.quicken(module))
        return spec

    def quicken(self, triton):
        if self.interprets:
            import_module("quick_interpreter")
        # For its cache's keys, each process would hash the half gigabyte of Triton's library.
        key = f"{triton.__version__}-{triton.__file__}-{os.stat(triton.__file__).st_mtime_ns}"
        triton.runtime.cache.triton_key = lambda: key


def live(serve, environment, *arguments):
    gc.freeze()  # To walk what the child has inherited would copy every page of it.
    quick_python.settle()
    sys.meta_path.insert(0, _AfterTriton(environment.get("TRITON_INTERPRET") == "1"))
    quick_python.with_room(_live)(serve, environment, *arguments)
