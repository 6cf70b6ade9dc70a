"""The tuning table's file: reading it, checking it, and adding to it without losing anything.

docs/reference/tuning.md describes the format. Fields that we do not know, such as a user's comment, are kept.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsemesh.core.atomic import write_file
from sparsemesh.core.textfile import parse_json

FORMAT = 1
FOLDER_VARIABLE = "SPARSEMESH_TUNING_DIR"
SHIPPED = Path(__file__).parent / "tables"
WRONG = "wrong"
"""How the reason begins for a config that was skipped because of its results."""

Entry = dict[str, Any]
"""A row, or the record of a skipped config. In memory its "machine" is the description, not the number."""

_ROW = {"problem": str, "shape": dict, "config": str, "ms": dict, "machine": int}
_SKIP = {"problem": str, "config": str, "reason": str, "machine": int}
_SECTIONS = {"single_rank": _ROW, "multi_rank": _ROW, "skipped": _SKIP}
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}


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

    def rows(self, multi_rank: bool = False) -> list[Entry]:
        """The rows for an op that runs on one device, or for one rank's share of an op that spans several."""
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
    sizes: tuple[str, ...]
    """The fields of a row's shape."""

    @property
    def path(self) -> Path:
        """The file itself."""
        return self.folder / f"{self.op}-{self.target}.json"

    def read(self) -> Table:
        """Raise TableError if the file is there but cannot be used."""
        try:
            document = parse_json(self.path.read_bytes())
            if not _is_newer(document):
                return self._parse(document)
        except FileNotFoundError:
            return Table({"format": FORMAT, "op": self.op, "arch": self.target}, {name: [] for name in _SECTIONS})
        except OSError as error:
            raise TableError(f"cannot read the tuning table {self.path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise TableError(f"the tuning table {self.path} is damaged ({error}); mend it, or move it away") from error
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
            text = _to_text(table)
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
        for field, expected in {"format": FORMAT, "op": self.op, "arch": self.target}.items():
            if document[field] != expected:
                raise ValueError(f'its "{field}" is {document[field]!r}, not {expected!r}')
        machines = document.pop("machines")
        for number, machine in enumerate(machines):
            _expect(machine, {"card": str}, f"machine {number}")
        _expect(document, dict.fromkeys(_SECTIONS, list), "the file")
        sections = {name: document.pop(name) for name in _SECTIONS}
        for name, entries in sections.items():
            for number, entry in enumerate(entries, start=1):
                where = f'entry {number} of "{name}"'
                _expect(entry, _SECTIONS[name], where)
                if entry["machine"] not in range(len(machines)):
                    raise ValueError(f'{where} names machine {entry["machine"]}, which is not in "machines"')
                entry["machine"] = machines[entry["machine"]]
                if _SECTIONS[name] is _ROW:
                    self._check_row(entry, where)
        return Table(document, sections)

    def _check_row(self, row: Entry, where: str) -> None:
        if sorted(row["shape"]) != sorted(self.sizes) or not _are_positive(row["shape"].values(), int):
            raise ValueError(f'the "shape" of {where} must give {", ".join(self.sizes)} as positive whole numbers')
        row["shape"] = {size: row["shape"][size] for size in self.sizes}
        if not _are_positive(row["ms"].values(), int, float):
            raise ValueError(f'the "ms" of {where} must hold positive numbers')


def _is_newer(document: Any) -> bool:
    return isinstance(document, dict) and type(document.get("format")) is int and document["format"] > FORMAT


def _are_positive(values: Iterable[Any], *kinds: type) -> bool:
    return all(type(value) in kinds and 0 < value < 2**63 for value in values)


def _expect(found: Any, fields: Mapping[str, type], where: str) -> None:
    if not isinstance(found, dict):
        raise ValueError(f"{where} must be an object")
    for field, kind in fields.items():
        if type(found.get(field)) is not kind:
            raise ValueError(f'{where} needs "{field}" as {_KINDS[kind]}')


def _to_text(table: Table) -> str:
    """JSON with one entry a line, so that it reads and diffs as a table."""
    machines: list[Entry] = []

    def numbered(entry: Entry) -> Entry:
        if entry["machine"] not in machines:
            machines.append(entry["machine"])
        return entry | {"machine": machines.index(entry["machine"])}

    sections = {name: list(map(numbered, entries)) for name, entries in table.sections.items()}
    fields = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in table.header.items()]
    for name, entries in {"machines": machines, **sections}.items():
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
        fields.append(f' "{name}": [\n{lines}\n ]' if entries else f' "{name}": []')
    return "{\n" + ",\n".join(fields) + "\n}\n"
