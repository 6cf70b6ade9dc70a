"""One CSV file for each rank."""

import csv
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sparsemesh.checks.collectives.rows import Row, Status

COLUMNS = ("rank", "operation", "variant", "shape", "dtype", "actual", "expected", "correct", "note")
_CORRECT = {Status.passed: "true", Status.failed: "false"}


def rank_file(folder: Path, rank: int) -> Path:
    """Where a rank's rows go."""
    return folder / f"rank{rank}.csv"


def as_text(cell: str) -> str:
    """The cell on one line, behind an apostrophe if a spreadsheet would take it for a formula."""
    cell = re.sub(r"[\x00-\x1f\x7f]", " ", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(200).rstrip(b"\r\n") == ",".join(COLUMNS).encode() or file.tell() == 0


def prepare_folder(folder: Path, ranks: Sequence[int]) -> None:
    """Make the folder, and empty these ranks' files of an earlier check. Refuse to touch any other file."""
    paths = [rank_file(folder, rank) for rank in ranks]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            if os.path.lexists(path) and not _is_ours(path):
                raise ValueError(f"--output-dir: {path} is not from an earlier check; move it, or give another folder")
        for path in paths:
            path.write_bytes(b"")
    except OSError as error:
        raise ValueError(f"--output-dir: cannot write in {folder} ({error.strerror}); give a writable folder") from None


def left_over(folder: Path, size: int) -> list[str]:
    """The files that an earlier check on more ranks left, which could be taken for this one's."""
    numbers = (int(found[1]) for path in folder.glob("rank*") if (found := re.fullmatch(r"rank(\d+)\.csv", path.name)))
    return [rank_file(folder, number).name for number in sorted(numbers) if number >= size]


@contextmanager
def row_writer(folder: Path, rank: int) -> Iterator[Callable[[Row], None]]:
    """A function that adds a row to the rank's file. Each is handed to the system at once, so that a crash keeps it."""
    with rank_file(folder, rank).open("w", buffering=1, newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)

        def write(row: Row) -> None:
            cells = row._asdict() | {"correct": _CORRECT.get(row.status, row.status)}
            writer.writerow(as_text(str(cells[column])) for column in COLUMNS)

        yield write
