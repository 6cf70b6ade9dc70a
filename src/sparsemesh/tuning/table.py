"""The tuning table's file: reading it, checking it, and adding to it without losing anything.

docs/reference/tuning.md describes the format. Fields that we do not know, such as a user's comment, are kept.

An op's shape can gain fields within one format. A row leaves out those that are at their defaults, and a row whose
shape has a field that we lack is kept, but never used.

The checks use no pydantic: an op's first call reads the shipped tables, and must need only torch.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparsemesh.core.atomic import write_file

FORMAT = 1
FOLDER_VARIABLE = "SPARSEMESH_TUNING_DIR"
SHIPPED = Path(__file__).parent / "tables"
WRONG = "wrong"
"""How the reason begins for a config that was skipped because of its results."""

Entry = dict[str, Any]
"""A row, or the record of a skipped config. In memory "machine" is the description, and "shape" has every field."""

_ROW = {"problem": str, "shape": dict, "config": str, "ms": dict, "machine": int}
_SKIP = {"problem": str, "config": str, "reason": str, "machine": int}
_SECTIONS = {"single_rank": _ROW, "multi_rank": _ROW, "skipped": _SKIP}
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}


class TableError(ValueError):
    """A table that cannot be read or written. The message names its file."""


def user_folder() -> Path:
    """Where the user's own tables are, whether or not it exists."""
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "sparsemesh", "tuning")


@dataclass
class Table:
    """What a file holds. A file that does not exist holds no entries."""

    header: dict[str, Any]
    sections: dict[str, list[Entry]]
    newer: dict[str, list[Entry]] = field(default_factory=dict)
    """By section, the rows whose shape has a field that only a newer release knows."""

    def rows(self, multi_rank: bool = False) -> list[Entry]:
        """The rows for an op that runs on one device, or for one rank's part of an op that spans several."""
        return self.sections["multi_rank" if multi_rank else "single_rank"]

    @property
    def skipped(self) -> list[Entry]:
        """The configs that the tuner gave up on, and why."""
        return self.sections["skipped"]


def _identity(entry: Entry) -> list[Any]:
    machine = entry["machine"]
    return [machine["card"], machine.get("ranks"), entry["problem"], entry.get("shape", entry["config"])]


def drop(entries: list[Entry], like: Entry) -> Entry:
    """Take out the row for the same problem and shape, or the skip of the same config, made on the same GPUs."""
    for place, entry in enumerate(entries):
        if _identity(entry) == _identity(like):
            return entries.pop(place)
    return {}


def put(entries: list[Entry], new: Entry) -> None:
    """Add an entry at the end, instead of the one that it outdates."""
    entries.append(drop(entries, new) | new)


@dataclass(frozen=True)
class TableFile:
    """The table of one op on one architecture, in some folder."""

    folder: Path
    op: str
    target: str
    shape_type: Any
    """The NamedTuple of a row's shape."""

    @property
    def path(self) -> Path:
        """The file itself."""
        return self.folder / f"{self.op}-{self.target}.json"

    def read(self) -> Table:
        """Raise TableError if the file is there but cannot be used."""
        try:
            document = json.loads(self.path.read_bytes(), parse_float=_number)
            if not _is_newer(document):
                return self._parse(document)
        except FileNotFoundError:
            return Table({"format": FORMAT, "op": self.op, "arch": self.target}, {name: [] for name in _SECTIONS})
        except OSError as error:
            raise TableError(f"cannot read the tuning table {self.path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON: {error}" if isinstance(error, json.JSONDecodeError) else error
            raise TableError(f"the tuning table {self.path} is damaged ({cause}); mend it, or move it away") from error
        raise TableError(
            f"the tuning table {self.path} has format {document['format']}, and this sparsemesh reads up to {FORMAT}; "
            "upgrade sparsemesh, or move the file away"
        )

    def read_to_update(self) -> Table:
        """The same, but also raise TableError if an update could not be written."""
        with self._locked():
            return self.read()

    def update(self, change: Callable[[Table], object]) -> None:
        """Change the table as it is on disk now. A reader, or a kill, sees all of the change or none of it."""
        with self._locked() as path:
            table = self.read()
            change(table)
            text = _to_text(table, self.shape_type._field_defaults)
            self._parse(json.loads(text))  # Never write what could not be read.
            write_file(path, text)

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        """Keep other writers out, and give the path behind any link. Raise TableError where we may not write."""
        from filelock import FileLock

        try:
            path = Path(os.path.realpath(self.path))
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                yield path
        except OSError as error:
            raise TableError(
                f"cannot write the tuning table {self.path}: {error.strerror}; choose another folder"
            ) from error

    def _parse(self, document: Any) -> Table:
        _expect(document, {"format": int, "op": str, "arch": str, "machines": list}, "the file")
        for name, expected in {"format": FORMAT, "op": self.op, "arch": self.target}.items():
            if document[name] != expected:
                raise ValueError(f'its "{name}" is {document[name]!r}, not {expected!r}')
        machines = document.pop("machines")
        for number, machine in enumerate(machines):
            _expect(machine, {"card": str}, f"machine {number}")
        _expect(document, dict.fromkeys(_SECTIONS, list), "the file")
        table = Table(document, {name: [] for name in _SECTIONS})
        for name, fields in _SECTIONS.items():
            for number, entry in enumerate(document.pop(name), start=1):
                where = f'entry {number} of "{name}"'
                _expect(entry, fields, where)
                if entry["machine"] not in range(len(machines)):
                    raise ValueError(f'{where} names machine {entry["machine"]}, which is not in "machines"')
                entry["machine"] = machines[entry["machine"]]
                if fields is _ROW:
                    self._complete_row(entry, where)
                is_newer = fields is _ROW and len(entry["shape"]) > len(self.shape_type._fields)
                (table.newer if is_newer else table.sections).setdefault(name, []).append(entry)
        return table

    def _complete_row(self, row: Entry, where: str) -> None:
        """Check its values, and fill in the defaults of its shape."""
        defaults = self.shape_type._field_defaults
        shape = dict.fromkeys(self.shape_type._fields) | defaults | row["shape"]
        for name in self.shape_type._fields:
            kind, value = type(defaults.get(name, 1)), shape[name]
            if type(value) is not kind or (kind is int and not _is_positive(value) and value != defaults.get(name)):
                wanted = "a positive whole number" if kind is int else _KINDS[kind]
                raise ValueError(f'the "shape" of {where} needs "{name}" as {wanted}')
        if not all(map(_is_positive, row["ms"].values())):
            raise ValueError(f'the "ms" of {where} must hold positive numbers')
        row["shape"] = shape


def _number(typed: str) -> float:
    """Tools that know only floats write a count back as 8.0."""
    return int(number) if (number := float(typed)).is_integer() else number


def _is_newer(document: Any) -> bool:
    return isinstance(document, dict) and type(document.get("format")) is int and document["format"] > FORMAT


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2**63


def _expect(found: Any, fields: Mapping[str, type], where: str) -> None:
    if not isinstance(found, dict):
        raise ValueError(f"{where} must be an object")
    for name, kind in fields.items():
        if type(found.get(name)) is not kind:
            raise ValueError(f'{where} needs "{name}" as {_KINDS[kind]}')


def _to_text(table: Table, defaults: Mapping[str, object]) -> str:
    """JSON with one entry a line, so that it reads and diffs as a table."""
    machines: list[Entry] = []

    def stored(entry: Entry, is_row: bool) -> Entry:
        if entry["machine"] not in machines:
            machines.append(entry["machine"])
        entry = entry | {"machine": machines.index(entry["machine"])}
        if is_row:
            entry["shape"] = dict(item for item in entry["shape"].items() if item not in defaults.items())
        return entry

    sections = {
        name: [stored(entry, _SECTIONS[name] is _ROW) for entry in entries + table.newer.get(name, [])]
        for name, entries in table.sections.items()
    }
    fields = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in table.header.items()]
    for name, entries in {"machines": machines, **sections}.items():
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
        fields.append(f' "{name}": [\n{lines}\n ]' if entries else f' "{name}": []')
    return "{\n" + ",\n".join(fields) + "\n}\n"
