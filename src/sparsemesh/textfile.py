"""Text files, read as people save them."""

import codecs
from pathlib import Path

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero high bytes of its spaces and line ends, which all fall on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(data) // 40):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_text(path: Path, argument: str, most_bytes: int, *, whole: bool = False) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop byte-order marks and carriage returns.

    A longer file is cut at `most_bytes`, or refused if it is needed `whole`. Errors begin with `argument`.
    """
    try:
        with path.open("rb") as file:
            data, is_cut = file.read(most_bytes), bool(file.read(1))
    except OSError as error:
        raise ValueError(f"{argument}: cannot read {path} ({error.strerror}); give the path of a text file") from error
    if is_cut and whole:
        raise ValueError(f"{argument}: {path} is larger than the limit of {most_bytes >> 20} MiB; give a shorter file")
    encoding = _encoding_of(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not is_cut)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{argument}: {path} is not {encoding.upper()} (byte 0x{data[error.start]:02x} on line {line}); "
            "save it as plain text in UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(f"{argument}: {path} has zero bytes, so it is not plain text; save it as plain text in UTF-8")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{argument}: {path} has no text in it; give a file with a few words at least")
    return text
