"""Tuning one rank's local experts in an `ExpertParallel`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from sparsemesh import cli
from sparsemesh.core.devices import INTERPRETER
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import FORWARD
from sparsemesh.tuning.lookup import HEURISTIC, forget


@pytest.mark.skipif(torch.cuda.is_available(), reason="it names the interpreter's table")
def test_its_rows_are_labelled_and_answer_only_for_a_group(tuning_dir):
    """K is more than a rank's experts."""
    result = CliRunner().invoke(cli.app, "tune --shape 32,32,4,4 --tokens 1 --group-size 2 --only forward")
    assert result.exit_code == 0, result.stderr
    table = json.loads((tuning_dir / "moe_forward-interpreter.json").read_text())
    (row,), shape = table["multi_rank"], MoEShape(4, 2, 32, 32, 2)
    assert (table["single_rank"], MoEShape(**row["shape"])) == ([], shape)
    assert row["problem"].endswith("as one of 2 ranks, timed alone")
    forget()
    assert FORWARD.choose(shape, INTERPRETER, multi_rank=True).row["problem"] == row["problem"]
    assert FORWARD.choose(shape, INTERPRETER).source == HEURISTIC
