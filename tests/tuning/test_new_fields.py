"""An op's shape gains fields, and the tables from before and after go on working."""

import json
import shutil
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import pytest
from tables import H100, OPS, row, shape, write

from sparsemesh.moe.menu import FORWARD
from sparsemesh.tuning.lookup import HEURISTIC
from sparsemesh.tuning.table import SHIPPED, TableError, put

KEPT = Path(__file__).parents[1] / "kept" / "format-1"
ADDED = {"packing": "none", "rank": 0, "rounded": False}


def grown(op):
    """The op as a later release might have it, whose `kind` forgets the new fields."""
    old = op.shape_type
    fields = namedtuple("Fields", [*old._fields, *ADDED], defaults=[*old._field_defaults.values(), *ADDED.values()])

    class Grown(fields):
        def __getattr__(self, name):
            return getattr(old(*self[: len(old._fields)]), name)

        @property
        def coordinates(self):
            return *self.__getattr__("coordinates"), self.rank

    return replace(op, shape_type=Grown)


LATER = grown(FORWARD)


def later(rows=8, **added):
    return LATER.shape_type(*shape(rows), **added)


def stored_shapes(file):
    return [each["shape"] for each in json.loads(file.path.read_text())["single_rank"]]


@pytest.mark.parametrize("folder", [KEPT, SHIPPED], ids=["kept", "shipped"])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_a_stored_table_gives_the_same_answers_and_is_rewritten_as_it_was(op, folder, tuning_dir):
    new, source = grown(op), op.table_file(folder, H100).path
    shutil.copy(source, tuning_dir)
    stored = json.loads(source.read_text())
    for section in ("single_rank", "multi_rank"):
        for each in stored[section][::7]:
            before, after = (
                one.choose(one.shape_type(**each["shape"]), H100, multi_rank=section == "multi_rank")
                for one in (op, new)
            )
            assert (after[:3], after.row["shape"]) == (before[:3], before.row["shape"] | ADDED)
    (file := new.table_file(tuning_dir, H100)).update(lambda table: None)
    assert json.loads(file.path.read_text()) == stored


def test_only_the_fields_that_are_off_their_defaults_are_written(tmp_path):
    file = write(tmp_path, row(later(), "16x64"), row(later(packing="int4", rank=8), "16x64"), op=LATER)
    plain = stored_shapes(write(tmp_path / "before", row(shape(8), "16x64")))[0]
    assert stored_shapes(file) == [plain, plain | {"packing": "int4", "rank": 8}]


@pytest.mark.parametrize("spelled", [{}, ADDED, {"rank": 0}])
def test_a_row_is_replaced_whether_or_not_it_spells_out_its_defaults(tmp_path, spelled):
    file = write(tmp_path, row(later(), "16x64"), row(later(rounded=True), "16x64"), op=LATER)
    document = json.loads(file.path.read_text())
    document["single_rank"][0]["shape"] |= spelled
    file.path.write_text(json.dumps(document))
    file.update(lambda table: put(table.rows(), row(later(), "16x128")))
    assert file.read().rows() == [row(later(rounded=True), "16x64"), row(later(), "16x128")]


@pytest.mark.parametrize("added", [{"packing": "int4"}, {"rank": 1}, {"rounded": True}], ids=str)
def test_a_row_never_answers_for_another_kind(tuning_dir, added):
    theirs = write(tuning_dir, row(later(**added), "hopper-32"), op=LATER)
    assert LATER.choose(later(9, **added), H100).source == str(theirs.path)
    assert LATER.choose(later(), H100).source == str(LATER.table_file(SHIPPED, H100).path)
    assert LATER.choose(later(**added | {"packing": "nf4"}), H100).source == HEURISTIC


def test_a_new_size_finds_its_nearest_row(tuning_dir):
    write(tuning_dir, row(later(rank=8), "hopper-32"), row(later(rank=128), "hopper-16"), op=LATER)
    assert [LATER.choose(later(rank=rank), H100).name for rank in (16, 64)] == ["hopper-32", "hopper-16"]


def test_a_row_from_a_newer_release_is_kept_and_never_used(tuning_dir):
    newer = row(later(packing="int4"), "hopper-32") | {"note": "mine"}
    file = write(tuning_dir, newer, op=LATER)
    with pytest.warns(RuntimeWarning, match="passed over: only a newer sparsemesh knows packing"):
        assert FORWARD.choose(shape(8), H100).source != str(file.path)
    FORWARD.table_file(tuning_dir, H100).update(lambda table: put(table.rows(), row(shape(8), "hopper-16")))
    assert file.read().rows() == [row(later(), "hopper-16"), newer]


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [("packing", 4, "text"), ("rank", -1, "a positive"), ("rank", False, "a positive"), ("rounded", 0, "true or")],
)
def test_a_new_field_of_the_wrong_type_is_named(tmp_path, name, value, wanted):
    file = write(tmp_path, row(later(), "16x64"), op=LATER)
    file.path.write_text(file.path.read_text().replace('"rows"', f'"{name}": {json.dumps(value)}, "rows"'))
    with pytest.raises(TableError, match=f'needs "{name}" as {wanted}'):
        file.read()
