"""Stopping an example with the install line, before an import would stop it with a traceback."""

import sys
from importlib.util import find_spec

LINES = {
    "transformers": "transformers>=5.17",
    "accelerate": "accelerate>=1.16",
    "peft": "peft>=0.22",
    "liger_kernel": "liger-kernel>=0.8",
}


def require(*modules: str) -> None:
    """Exit unless they are all installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        wanted = " ".join(f"'{LINES[module]}'" for module in missing)
        sys.exit(f"This example needs {' and '.join(missing)}; run `pip install {wanted}`")
