"""The optional dependencies, and what to say when one is missing."""

import re
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple


class Extra(NamedTuple):
    """A package, and the oldest version that pyproject.toml accepts."""

    package: str
    oldest: str

    def __str__(self) -> str:
        return f"{self.package}>={self.oldest}"


EXTRAS = {"hf": Extra("transformers", "5.17"), "plot": Extra("matplotlib", "3.8")}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def require(name: str) -> None:
    """Raise ImportError, with the install line, unless the extra's package is there and not too old."""
    extra = EXTRAS[name]
    found = next((each.version for each in metadata.distributions(name=extra.package)), None)
    if find_spec(extra.package) is None:
        lack = f"{extra.package}, which comes with sparsemesh[{name}]"
    elif found and _release(found) < _release(extra.oldest):
        lack = f"{extra.package} {extra.oldest}, and {found} is too old"
    else:
        return
    raise ImportError(f"this needs {lack}; run `pip install '{extra}'`")
