"""The table's file."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from tables import row, shape, write

from sparsemesh.tuning.table import TableError, put, user_folder


def test_a_row_replaces_only_its_own_shape_on_its_own_gpu_and_comments_stay(tmp_path):
    old = [row(shape(8), "16x64") | {"note": "mine"}, row(shape(8), "16x64", "H200"), row(shape(9), "from-the-future")]
    file = write(tmp_path, *old)
    file.path.write_text(json.dumps({"note": "for the cluster", **json.loads(file.path.read_text())}))
    file.update(lambda table: put(table.rows(), row(shape(8), "16x128")))
    assert file.read().rows() == [*old[1:], old[0] | {"config": "16x128"}]
    assert file.read().header["note"] == "for the cluster"


def test_writers_at_the_same_time_lose_no_row(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        files = list(threads.map(lambda rows: write(tmp_path, row(shape(rows), "16x64")), range(1, 33)))
    assert sorted(found["shape"]["rows"] for found in files[0].read().rows()) == list(range(1, 33))


def test_a_write_that_fails_leaves_the_old_table(tmp_path, monkeypatch):
    file = write(tmp_path, row(shape(8), "16x64"))
    before = file.path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TableError, match="No space left"):
        write(tmp_path, row(shape(9), "16x64"))
    assert file.path.read_bytes() == before


def test_a_row_that_could_not_be_read_back_is_not_written(tmp_path):
    file = write(tmp_path, row(shape(8), "16x64"))
    with pytest.raises(ValueError, match="a positive whole number"):
        write(tmp_path, row(shape(0), "16x64"))
    assert len(file.read().rows()) == 1


def test_a_linked_table_stays_linked_and_keeps_its_mode(tmp_path):
    real = write(tmp_path / "shared", row(shape(8), "16x64"))
    real.path.chmod(0o660)
    (tmp_path / real.path.name).symlink_to(real.path)
    write(tmp_path, row(shape(9), "16x64"))
    assert (len(real.read().rows()), real.path.stat().st_mode & 0o777) == (2, 0o660)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_reads_the_same(tmp_path, encoding):
    file = write(tmp_path, row(shape(8), "16x64"))
    before = file.read()
    file.path.write_text(file.path.read_text(), encoding=encoding, newline="\r\n")
    assert file.read() == before


def test_a_table_that_went_through_another_tool_reads_the_same(tmp_path):
    file = write(tmp_path, row(shape(8), "16x64"))
    before = file.read()
    file.path.write_text(json.dumps(json.loads(file.path.read_text(), parse_int=float), sort_keys=True))
    assert file.read() == before
    assert str(file.read().rows()[0]["shape"]) == str(before.rows()[0]["shape"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"skipped": []\n}', '"skip', "is damaged .*not JSON.*line 12"),
        ('"skipped"', '// ours\n"skipped"', "not JSON.*line 12 column 2"),
        ('"format": 1', '"format": 2', "has format 2.*upgrade sparsemesh"),
        ('"format": 1', '"format": "1"', 'needs "format" as a whole number'),
        ('"moe_forward"', '"moe_backward"', "not 'moe_forward'"),
        ('"sm_90"', '"sm_80"', "not 'sm_90'"),
        ('"multi_rank": []', '"multi_rank": [3]', 'entry 1 of "multi_rank" must be an object'),
        ('"rows": 8', '"rows": 0', 'needs "rows" as a positive whole number'),
        ('"rows": 8', '"rows": "8"', 'needs "rows" as a positive whole number'),
        ('"rows": 8', '"tokens": 8', 'needs "rows"'),
        ('"machine": 0', '"machine": 1', "names machine 1"),
        ('"card"', '"gpu"', 'machine 0 needs "card"'),
        ("1.5", "NaN", "positive numbers"),
        ('"config": "16x64"', '"config": null', 'needs "config" as text'),
    ],
)
def test_a_table_that_cannot_be_used_is_named_with_the_cause(tmp_path, old, new, message):
    file = write(tmp_path, row(shape(8), "16x64"))
    file.path.write_text(file.path.read_text().replace(old, new), encoding="utf-8")
    with pytest.raises(TableError, match=f"{re.escape(str(file.path))} .*{message}"):
        file.read()


def test_the_users_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    assert str(user_folder()) == "/home/me/.config/sparsemesh/tuning"
    monkeypatch.setenv("XDG_CONFIG_HOME", "/settings")
    assert str(user_folder()) == "/settings/sparsemesh/tuning"
    monkeypatch.setenv("SPARSEMESH_TUNING_DIR", "~/tables")
    assert str(user_folder()) == "/home/me/tables"
