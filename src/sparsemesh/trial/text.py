"""The text of a trial, read as people save it."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

MOST_BYTES = 16 * 2**20
"""A trial sees far less than this, so the rest of a larger file is not read."""

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def default_text() -> str:
    """The Python language reference, as it comes with every Python."""
    return "\n".join(topics[name] for name in sorted(topics))


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero high bytes of its spaces and line ends, which all fall on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(data) // 40):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop byte-order marks and carriage returns."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES)
    except OSError as error:
        raise ValueError(f"--text: cannot read {path} ({error.strerror}); give the path of a text file") from error
    encoding = _encoding_of(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < MOST_BYTES)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(
            f"--text: {path} is not {encoding.upper()} (byte 0x{data[error.start]:02x} on line {line}); "
            "save it as plain text in UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(f"--text: {path} has zero bytes, so it is not plain text; save it as plain text in UTF-8")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"--text: {path} has no text in it; give a file with a few words at least")
    return text
