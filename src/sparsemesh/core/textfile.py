"""Text files, read as people save them."""

import codecs
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A terminal's colours, cursor movements and window titles.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B)")
_JSON_MISTAKES = {
    r"^(<<<<<<<|=======|>>>>>>>)": "a merge conflict is left in it",
    r"^(//|/\*|#)": "JSON has no comments",
    r"^['\u2018\u201c\u201d]": "JSON takes only straight double quotes",
    r"^,?\s*[\]}]": "look for a comma too many",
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
    text = re.sub(r"\r\r\n|\r\n?", "\n", _ESCAPES.sub("", text.replace("\ufeff", ""))).rstrip()
    if not text:
        raise ValueError(f"{argument}: {path} has no text in it; give a file that is not empty")
    return unicodedata.normalize("NFC", text)


def _number(typed: str) -> float:
    """Tools that know only floats write a count back as 8.0."""
    return int(number) if (number := float(typed)).is_integer() and abs(number) < 2**53 else number


def parse_json(text: str | bytes) -> Any:
    """Raise ValueError with the line, what is on it, and the likely cause."""
    try:
        return json.loads(text, parse_float=_number)
    except json.JSONDecodeError as error:
        if not (rest := error.doc[error.pos :].strip()) or error.msg.startswith("Unterminated"):
            raise ValueError(
                f"it is cut short at line {error.lineno}" if error.doc.strip() else "it is empty"
            ) from None
        cause = next((cause for sign, cause in _JSON_MISTAKES.items() if re.search(sign, rest)), error.msg.lower())
        found = error.doc[error.pos : error.pos + 24].splitlines()[0]
        raise ValueError(f"line {error.lineno} is not JSON at {found!r}: {cause}") from None
