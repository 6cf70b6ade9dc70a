"""Importing a peer's kernels without the rest of its package."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path


def skip_init(package: str, *inner: str) -> None:
    """Register a package and some of its own without running their `__init__`. Those that are imported already stay."""
    spec = find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f"{package} is not installed")
    root = Path(spec.submodule_search_locations[0])
    for parts in ((), *(name.split(".") for name in inner)):
        if (name := ".".join([package, *parts])) in sys.modules:
            continue
        empty = ModuleSpec(name, None, is_package=True)
        empty.submodule_search_locations = [str(root.joinpath(*parts))]
        sys.modules[name] = module_from_spec(empty)
        if parts:
            setattr(sys.modules[name.rpartition(".")[0]], parts[-1], sys.modules[name])
