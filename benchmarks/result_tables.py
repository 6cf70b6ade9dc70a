"""A file of benchmarks/results/, and the tables that show it."""

import json
from pathlib import Path

import script_tables
import simulator_tables

from sparsemesh.tools.bench.report import Record, Table
from sparsemesh.tools.moe.lora.report import lora_tables
from sparsemesh.tools.moe.model.report import TABLES as MODEL_TABLES
from sparsemesh.tools.moe.parallel.report import experts_tables
from sparsemesh.tools.moe.quantized.report import quantized_tables
from sparsemesh.tools.moe.report import moe_tables
from sparsemesh.tools.ring.report import ring_tables
from sparsemesh.tools.selection.report import select_tables
from sparsemesh.tools.sparse.report import sparse_tables

_TABLES = {
    "moe": moe_tables,
    "lora": lora_tables,
    "quantized": quantized_tables,
    **MODEL_TABLES,
    "experts": experts_tables,
    "ring": ring_tables,
    "select": select_tables,
    "sparse": sparse_tables,
    **script_tables.TABLES,
    **simulator_tables.TABLES,
}


def read_result(name: str) -> Record:
    """By its file's name."""
    return json.loads((Path(__file__).parent / "results" / name).read_text())


def tables_of(result: Record) -> list[Table]:
    """As the command that made it prints them."""
    return _TABLES[result.get("benchmark", "trial")](result)
