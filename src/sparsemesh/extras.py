"""The optional dependencies, and what to say when one is missing."""

from importlib.util import find_spec

_PACKAGES = {"hf": "transformers", "plot": "matplotlib"}


def require(extra: str) -> None:
    """Raise ImportError, with the install line, unless the extra's package is there."""
    if find_spec(_PACKAGES[extra]) is None:
        raise ImportError(f"this needs {_PACKAGES[extra]}: in sparsemesh's folder, run `pip install '.[{extra}]'`")
