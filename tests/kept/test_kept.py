"""What users wrote and stored goes on working. The files here never change: a new format gets a folder of its own."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from kept import interface

from sparsemesh import MoE, sim
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe.quantized.activations import WEIGHT_FORMATS
from sparsemesh.sim.mesh.files import to_document
from sparsemesh.tools.op import tunables

STORED = Path(__file__).parent / "format-1"
H100 = TYPICAL_GPUS["sm_90"]


def test_no_name_argument_default_flag_or_config_is_gone():
    assert interface.missing(interface.recorded(), interface.current()) == []


def test_each_one_that_the_docs_show_is_on_record():
    new = interface.missing(interface.documented(), interface.recorded())
    assert new == [], "run `python tests/kept/interface.py`"
    assert interface.off_record(interface.names_in(interface.user_docs())) == []


@pytest.mark.parametrize("example", sorted((interface.ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_documented_names(example):
    assert interface.off_record(interface.names_in(example.read_text())) == []


def test_an_internal_name_in_an_example_would_show():
    code = "from sparsemesh import MoE, core\nfrom sparsemesh import hf\nhf.patch(hf.experts_forward)"
    assert interface.off_record(interface.names_in(code)) == ["sparsemesh.core", "sparsemesh.hf.experts_forward"]


def test_a_moved_argument_and_a_changed_default_would_show(monkeypatch):
    monkeypatch.setattr("sparsemesh.select_topk", lambda k, scores, *, lengths=0: None)
    gone = interface.missing(interface.recorded(), interface.current())
    assert gone == [f"sparsemesh.select_topk {part}" for part in ("0:scores", "1:k", "lengths=None")]


@pytest.mark.parametrize("op", tunables(), ids=lambda op: op.name)
def test_a_stored_table_opens_whole_and_answers(op, tuning_dir):
    (file := op.table_file(tuning_dir, H100)).path.write_bytes((STORED / file.path.name).read_bytes())
    stored = json.loads(file.path.read_text())
    assert stored["single_rank"]
    assert [skip["config"] for skip in file.read().skipped] == [skip["config"] for skip in stored["skipped"]]
    for section in ("single_rank", "multi_rank"):
        for row in stored[section]:
            choice = op.choose(op.shape_type(**row["shape"]), H100, multi_rank=section == "multi_rank")
            assert (choice.name, str(file.path) in choice.source) == (row["config"], True)


def test_a_stored_topology_opens_whole():
    assert to_document(sim.load_topology(STORED / "cluster.yaml")) == yaml.safe_load(
        (STORED / "cluster.yaml").read_text()
    )


@pytest.mark.usefixtures("plain_cpu")
def test_a_stored_checkpoint_computes_what_it_did():
    stored = torch.load(STORED / "moe.pt")
    layer = MoE(*stored["sizes"], **stored["options"])
    layer.load_state_dict(stored["state"])
    torch.testing.assert_close(layer(stored["x"]), stored["out"])


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_a_stored_quantized_checkpoint_computes_what_it_did(format):
    """Its matrices end in short blocks, and neighbouring blocks have different scales."""
    stored = torch.load(STORED / f"moe-{format}.pt")
    layer = MoE(*stored["sizes"], **stored["options"]).quantize(format)
    layer.load_state_dict(stored["state"])
    torch.testing.assert_close(layer(stored["x"]), stored["out"])
