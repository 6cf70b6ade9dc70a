"""The optional dependencies, and what to say when one is missing."""

import re
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple


class Extra(NamedTuple):
    """A package, and the versions that pyproject.toml installs for it."""

    package: str
    oldest: str
    below: str | None = None

    def __str__(self) -> str:
        return f"{self.package}>={self.oldest}" + (f",<{self.below}" if self.below else "")


EXTRAS = {"hf": Extra("transformers", "5.17", below="5.18"), "plot": Extra("matplotlib", "3.8")}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def require(name: str, *, or_newer: bool = True) -> None:
    """Raise ImportError, with the install line, unless the extra's package is there and not too old.

    Code that stands on the package's internals turns `or_newer` off.
    """
    extra = EXTRAS[name]
    found = next((each.version for each in metadata.distributions(name=extra.package)), None)
    if find_spec(extra.package) is None:
        lack = f"{extra.package}, which comes with sparsemesh[{name}]"
    elif found and _release(found) < _release(extra.oldest):
        lack = f"{extra.package} {extra.oldest}, and {found} is too old"
    elif found and extra.below and not or_newer and _release(found) >= _release(extra.below):
        lack = f"{extra.package} {extra.oldest}, and {found} is too new"
    else:
        return
    raise ImportError(f"this needs {lack}; run `pip install '{extra}'`")
