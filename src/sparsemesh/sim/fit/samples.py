"""Measured times, from nccl-tests' output, from `sparsemesh bench collectives`, or from a CSV file."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from sparsemesh.core.notices import warn_once
from sparsemesh.core.textfile import read_text
from sparsemesh.sim.fit.nccl_log import is_log, read_log

OPS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send_recv",
)
COLUMNS = ("op", "size_bytes", "time_us", "ranks")
MOST_BYTES = 16 * 2**20
MOST_RANKS = 1024

_SQUEEZED_OPS = {op.replace("_", ""): op for op in OPS}
_TEST_NAME = re.compile("|".join(op.replace("_", "[-_ ]?") for op in OPS), re.IGNORECASE)


class Sample(NamedTuple):
    """One timed call. Its size follows nccl-tests: the whole buffer, where the ranks hold chunks of one."""

    op: str
    size: int
    seconds: float
    ranks: int
    nodes: int
    hardware: str


class _Row(BaseModel):
    op: str
    size_bytes: int
    time_us: float


class _Machine(BaseModel):
    device: str


class _Benchmark(BaseModel):
    """As much of what `sparsemesh bench collectives` writes as a fit needs."""

    ranks: int
    nodes: int
    shared_gpus: bool = False
    complete: bool = True
    machine: _Machine
    rows: list[_Row]


def read_samples(path: Path, op: str | None = None, warn: Callable[[str], None] = warn_once) -> list[Sample]:
    """Tell the format by the content. `op` names the collective of a log that does not."""
    text = read_text(path, "FILE", MOST_BYTES, whole=True)

    def warn_here(message: str) -> None:
        warn(f"{path}: {message}")

    try:
        if is_log(text):
            rows = read_log(text, op or _op_in(path.name), _TEST_NAME.fullmatch, warn_here)
            found: Iterator[Sample] = (_sample(f"the row of {row.size} bytes", *row) for row in rows)
        else:
            found = _from_json(text, warn_here) if re.search(r"^\s*\{", text[:4096], re.MULTILINE) else _from_csv(text)
        # For a size too small to divide among the ranks, nccl-tests times a call that sends nothing.
        samples = [sample for sample in found if sample.ranks > 1 and sample.size]
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error
    if not samples:
        raise ValueError(
            f"{path}: it holds no times of two or more ranks; give the output of a finished run on several GPUs"
        )
    return samples


def _op_in(text: str) -> str | None:
    return _op_named(match[0]) if (match := _TEST_NAME.search(text)) else None


def _op_named(name: str) -> str:
    if (squeezed := re.sub(r"[-_\s]|perf$", "", name.strip().lower())) not in _SQUEEZED_OPS:
        raise ValueError(f"the op {name!r} is not known; use one of {', '.join(OPS)}")
    return _SQUEEZED_OPS[squeezed]


def _sample(where: str, op: str, size: float, microseconds: float, ranks: float, nodes: float, hardware: str) -> Sample:
    if not (0 <= size < math.inf and (0 < microseconds < math.inf or size == microseconds == 0)):
        raise ValueError(f"{where}: the time must be above zero, and the size not below; mend or remove the row")
    if not (1 <= nodes <= ranks <= MOST_RANKS and ranks % nodes == 0 == nodes % 1):
        raise ValueError(f"{where}: {ranks:g} ranks on {nodes:g} nodes; give up to {MOST_RANKS}, as many on each node")
    try:
        return Sample(_op_named(op), int(size), microseconds * 1e-6, int(ranks), int(nodes), " ".join(hardware.split()))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _from_json(text: str, warn: Callable[[str], None]) -> Iterator[Sample]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error}); give the file as the benchmark wrote it") from None
    if not isinstance(document, dict) or document.get("benchmark") != "collectives":
        raise ValueError("this JSON is not from `sparsemesh bench collectives --output FILE`; give one that is")
    if document.get("format") not in (1, "1"):
        raise ValueError(f"its format is {document.get('format')!r}, and this sparsemesh reads 1; upgrade it")
    try:
        result = _Benchmark.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise ValueError(f"it is damaged ({field}: {first['msg'].lower()}); run the benchmark again") from None
    if result.shared_gpus:
        raise ValueError("its ranks shared a GPU, so its times say nothing of any link; measure with a GPU for each")
    if not result.complete:
        warn("the benchmark did not finish; its rows so far are used")
    machine = (result.ranks, result.nodes, result.machine.device)
    for number, row in enumerate(result.rows, start=1):
        yield _sample(f"row {number}", row.op, row.size_bytes, row.time_us, *machine)


def _from_csv(text: str) -> Iterator[Sample]:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            if set(COLUMNS) <= set(names := _column_names(cells)):
                rows = ((reader.line_num, row) for row in reader if "".join(row).strip())
                return _from_rows(names, {line: row for line, row in rows if _column_names(row) != names})
    raise ValueError(
        "this is not nccl-tests' output, nor that of `sparsemesh bench collectives`, nor a CSV file with the columns "
        f"{', '.join(COLUMNS)}, and optionally nodes and hardware"
    )


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"\W+", "_", cell.casefold().replace("\N{GREEK SMALL LETTER MU}", "u")).strip("_") for cell in cells]


def _from_rows(names: list[str], rows: dict[int, list[str]]) -> Iterator[Sample]:
    if twice := [name for name in (*COLUMNS, "nodes", "hardware") if names.count(name) > 1]:
        raise ValueError(f"it has two columns named {twice[0]}; keep one")
    records = {line: dict(zip(names, map(str.strip, cells), strict=False)) for line, cells in rows.items()}
    # "5,98" shows that the file's decimal mark is a comma, as "1,076" does not.
    decimal_comma = any(re.search(r",(\d{1,2}|\d{4,})$", record.get("time_us", "")) for record in records.values())
    for line, record in records.items():
        if rows[line][0].startswith(("#", "```")):
            continue
        if "".join(rows[line][len(names) :]).strip():
            raise ValueError(f"line {line} has more cells than the heading; put a cell that holds a comma in quotes")
        size, microseconds, ranks, nodes = (
            _number(record.get(name, "1" if name not in names else ""), f"line {line}, {name}", decimal_comma)
            for name in (*COLUMNS[1:], "nodes")
        )
        op, hardware = record.get("op", ""), record.get("hardware", "")
        yield _sample(f"line {line}", op, size, microseconds, ranks, nodes, hardware)


def _number(cell: str, where: str, decimal_comma: bool) -> float:
    text = re.sub(r"[\s']", "", cell)
    if decimal_comma:
        text = text.translate(str.maketrans(",.", ".,"))
    is_time = where.endswith("time_us")
    is_grouped = re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d*)?", text)
    if is_time and not decimal_comma and re.fullmatch(r"\d{1,3},\d{3}", text):
        raise ValueError(f"{where}: {cell!r} could mean two things; write it with a decimal point and no comma")
    try:
        number = float(text.replace(",", "") if is_grouped else text)
    except ValueError:
        raise ValueError(f"{where}: cannot read {cell!r}; give a plain number, or remove the row") from None
    if not is_time and number % 1:
        raise ValueError(f"{where}: {cell!r} is not a whole number; write it with digits alone")
    return number
