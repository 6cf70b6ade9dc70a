"""Text files, read as people save them."""

import codecs
import re
import unicodedata
from pathlib import Path

import chardet

# No legacy code page is among them, since a wrong guess at one would silently change the text.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# A terminal's colours, cursor movements and window titles.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B)")


def read_text(path: Path, argument: str, most_bytes: int, *, whole: bool = False) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and undo what an editor or a terminal has added to the text.

    That is byte-order marks, carriage returns, colour codes, decomposed accents, and the blank space at the end.
    A longer file is cut at `most_bytes`, or refused if it is needed `whole`. Errors begin with `argument`.
    """
    try:
        with path.open("rb") as file:
            data, is_cut = file.read(most_bytes), bool(file.read(1))
    except OSError as error:
        raise ValueError(f"{argument}: cannot read {path} ({error.strerror}); give the path of a text file") from error
    if is_cut and whole:
        raise ValueError(f"{argument}: {path} is larger than the limit of {most_bytes >> 20} MiB; give a shorter file")
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"] or "utf-8"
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
    text = re.sub(r"\r\r\n|\r\n?", "\n", _ESCAPES.sub("", text.replace("\ufeff", ""))).rstrip()
    if not text:
        raise ValueError(f"{argument}: {path} has no text in it; give a file that is not empty")
    return unicodedata.normalize("NFC", text)
