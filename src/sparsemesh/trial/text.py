"""The text of a trial."""

from pathlib import Path
from pydoc_data.topics import topics

from sparsemesh.core import textfile
from sparsemesh.trial.records import Chat, looks_like_records, parse_records

MOST_BYTES = 16 * 2**20
"""A trial sees far less than this, so the rest of a larger file is not read."""

Text = str | list[str | Chat]
"""Plain text, or records."""


def default_text() -> str:
    """The Python language reference, as it comes with every Python."""
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> Text:
    """The user's own. Records are known by the file's name, or else by how it begins."""
    text = textfile.read_text(path, "--text", MOST_BYTES)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not looks_like_records(text):
        return text
    # A pipe has no size, and in UTF-32 a character takes four bytes.
    is_cut = path.stat().st_size > MOST_BYTES if path.is_file() else len(text.encode()) > MOST_BYTES // 8
    return parse_records(text, f"--text: {path}", is_cut)
