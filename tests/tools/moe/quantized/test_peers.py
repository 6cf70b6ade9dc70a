"""Our calls of the serving peers: on stand-ins, and against the peers' own source where that is on the path."""

import ast
import json
from importlib.machinery import PathFinder
from inspect import Parameter, Signature
from pathlib import Path

import pytest
import serving_peers
import torch

from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.quantized import steps
from sparsemesh.tools.moe.quantized.peers import deepgemm, vllm_triton
from sparsemesh.tools.moe.quantized.peers.table import PEERS
from sparsemesh.tools.moe.quantized.rows import Entrant, Row

CPU = torch.device("cpu")
ROOTS = {
    name: spec and Path(spec.origin).parent for name in ("vllm", "humming") for spec in [PathFinder.find_spec(name)]
}


@pytest.fixture
def statuses(monkeypatch):
    serving_peers.install(monkeypatch)
    monkeypatch.setattr(vllm_triton, "_CALLS", 1)
    found = {}
    for name, peer in PEERS.items():
        for format in peer.formats + peer.fp8_formats:
            row = Row("toy", Layer(384, 128, 3, 2, format=format.replace("bfloat16", "")), 5, False, ())
            steps.begin(row, CPU)
            record = steps.enter(row, Entrant(name, row.layer, peer.load), False, CPU)
            found[name, format] = record.get("reason", record["status"])
    return found


def test_each_peer_computes_the_layer_on_its_stand_ins(statuses):
    assert statuses == dict.fromkeys(statuses, "ok")
    *tried, chosen = serving_peers.FORCED[-4:]
    assert [config and config["BLOCK_SIZE_N"] for config in tried] == [None, 64, 128]
    assert chosen in tried
    in_mxfp4 = {(mode, scales) for format, mode, scales in serving_peers.ACTIVATIONS if format == "mxfp4" and scales}
    by_row = {(mode, (0, False)) for mode in ("indexed", "grouped_contiguous")}
    assert in_mxfp4 == by_row | {("indexed", (128, False)), ("grouped_contiguous", (128, True))}


def test_deepgemms_sum_takes_one_call_where_vllm_allows_it():
    assert deepgemm._spans(3072) == [slice(0, 3072)]
    assert deepgemm._spans(2944) == [slice(0, 2048), slice(1920, 2944)]


def test_vllm_also_tries_its_tables_of_the_other_hopper_gpus(tmp_path):
    name = "E=3,N=128,device_name=NVIDIA_{},dtype=fp8_w8a8,block_shape=[128,128].json"
    for gpu in ("H200", "B200"):
        (tmp_path / name.format(gpu)).write_text(json.dumps({"triton_version": "3", "1": {gpu: 1}, "8": {gpu: 8}}))
    (tmp_path / "E=3,N=128,device_name=NVIDIA_H200.json").write_text(json.dumps({"1": {"bfloat16": 1}}))
    for format, expected in (("fp8", {"H200": 8}), ("", {"bfloat16": 1})):
        down = Layer(256, 128, 3, 2, format=format).parameters(torch.device("meta"))["down"]
        assert list(vllm_triton._candidates(tmp_path, down, 7, 2))[:-2] == [None, expected]


def real_signature(module, name):
    package, *parts = module.replace("triton_kernels.", "vllm.third_party.triton_kernels.").split(".")
    path = ROOTS[package].joinpath(*parts)
    node = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())
    for part in name.split("."):
        node = next(each for each in node.body if getattr(each, "name", None) == part)
    if isinstance(node, ast.ClassDef):
        leading, named = [(each.target.id, each.value) for each in node.body if isinstance(each, ast.AnnAssign)], []
    else:
        names, defaults = [each.arg for each in node.args.args if each.arg != "self"], node.args.defaults
        leading = zip(names, [None] * (len(names) - len(defaults)) + defaults, strict=True)
        named = zip([each.arg for each in node.args.kwonlyargs], node.args.kw_defaults, strict=True)
    kinds = (leading, Parameter.POSITIONAL_OR_KEYWORD), (named, Parameter.KEYWORD_ONLY)
    return Signature([Parameter(n, kind, default=d or Parameter.empty) for pairs, kind in kinds for n, d in pairs])


@pytest.mark.skipif(not all(ROOTS.values()), reason="needs the source of vllm and humming-kernels on the path")
@pytest.mark.usefixtures("statuses")
def test_every_call_fits_the_real_function():
    assert len({call[:2] for call in serving_peers.CALLS}) == 26
    for module, name, positional, keywords in serving_peers.CALLS:
        bound = real_signature(module, name).bind(*positional, **{each: each for each in keywords})
        assert list(bound.arguments) == list(bound.arguments.values()), name
