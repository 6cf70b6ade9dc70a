"""The text of a trial."""

from pathlib import Path
from pydoc_data.topics import topics

from sparsemesh.core import textfile

MOST_BYTES = 16 * 2**20
"""A trial sees far less than this, so the rest of a larger file is not read."""


def default_text() -> str:
    """The Python language reference, as it comes with every Python."""
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> str:
    """The user's own."""
    return textfile.read_text(path, "--text", MOST_BYTES)
