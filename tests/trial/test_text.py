"""Text files as people save them."""

import codecs
import unicodedata

import pytest

from sparsemesh.trial import text
from sparsemesh.trial.text import read_text

TEXT = "Grüße aus 東京 🙂\nthe second line"


def read(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    return read_text(tmp_path / "text")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, line_end):
    assert read(tmp_path, mark + TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    "saved",
    [
        unicodedata.normalize("NFD", TEXT),
        TEXT + "\n",
        TEXT + "\n \n",
        TEXT.replace("\n", "\r\r\n"),
        "\x1b]0;a title\a" + TEXT.replace("second", "\x1b[1;32msecond\x1b(B\x1b[m\x1b[K"),
    ],
    ids=["macOS accents", "a last line end", "blank lines", "line ends converted twice", "from a terminal"],
)
def test_what_an_editor_or_a_terminal_adds_is_undone(tmp_path, saved):
    assert read(tmp_path, saved.encode()) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no text"),
        (codecs.BOM_UTF8 + b" \r\n", "no text"),
        ("one\ntwo é.".encode("cp1252"), r"not UTF-8 \(byte 0xe9 on line 2\)"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16"),
        (b"PK\x03\x04\x00\x00\x00\x00 some archive", "not plain text"),
    ],
)
def test_what_cannot_be_read_names_the_cause(tmp_path, data, cause):
    with pytest.raises(ValueError, match=f"--text: .*{cause}"):
        read(tmp_path, data)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["一个人在东京, 今天天气很好。", "Привет, мир.", "\u201cWell,\u201d she said."])
def test_utf16_without_its_mark_may_begin_in_any_script(tmp_path, line, encoding):
    lines = "\n".join([line] * 20)
    assert read(tmp_path, lines.encode(encoding)) == lines


@pytest.mark.parametrize(
    ("line", "encoding"), [("Café au lait.\n", "cp1252"), ("Привет, мир.\n", "cp1251"), ("今天天气很好。\n", "gbk")]
)
def test_a_legacy_encoding_is_never_guessed(tmp_path, line, encoding):
    with pytest.raises(ValueError, match=r"not UTF-8 .* on line 1"):
        read(tmp_path, (line * 20).encode(encoding))


def test_a_long_file_is_cut_between_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MOST_BYTES", 7)
    assert read(tmp_path, "東京東京".encode()) == "東京"
