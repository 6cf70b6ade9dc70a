"""Every family that has experts, on a mesh, against `from_pretrained`: its bits, its loss, and its saved copy.

The ranks are processes on gloo, since the simulator, which times every op, takes several times as long.
"""

from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from families import CannotBuild, expert_families, tiny
from forked import needs_fork, torchrun
from packaging.version import Version
from spread_models import assert_same_bits, empty_like, mesh_of, tensors_of
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from sparsemesh import hf
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.experts.gates import find_gate
from sparsemesh.hf.parallel.router_loss import has_router_loss

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh")]
IS_OLD = Version(transformers.__version__) < Version("5.27")
TOKENS = torch.randint(3, 30, (2, 12), generator=torch.Generator().manual_seed(0))
PARTS = 4
"""The families of a part share their ranks. Each part plays another of four."""


class Case(NamedTuple):
    folder: Path
    stock: Any
    can_spread: bool
    is_pooled: bool
    loss: float | None


def _run(model, tokens, is_pooled):
    options = {"output_router_logits": True} if is_pooled else {}
    return model(input_ids=tokens, labels=tokens, use_cache=False, **options)


def _prepare(folder):
    (source := tiny(folder.name, experts=6)).save_pretrained(folder / "before")
    stock = type(source).from_pretrained(folder / "before", experts_implementation="eager")
    can_spread = bool(modules := experts_of(stock)) and all(map(find_gate, modules))
    try:
        pooled = _run(stock, TOKENS, True) if can_spread and has_router_loss(stock) else None
        is_pooled = pooled is not None and pooled.router_logits is not None
        loss = float((pooled if is_pooled else _run(stock, TOKENS, False)).loss) if can_spread else None
    except Exception:  # It needs more than text, or has no head.
        is_pooled, loss = False, None
    return Case(folder, stock, can_spread, is_pooled, loss)


def _load(case, mesh):
    model = hf.parallelize(empty_like(case.stock), mesh) if case.can_spread else empty_like(case.stock)
    if case.folder.name == "diffusion_gemma":
        with pytest.raises(ValueError, match="in another layer"):
            hf.fully_shard(model, mesh)
    else:
        hf.fully_shard(model, mesh)
    hf.load(model, case.folder / "before")
    return model.eval()


def _meshes(**sizes):
    """For a model that can be spread, and for one that cannot."""
    return {True: mesh_of("cpu", **sizes), False: mesh_of("cpu", dp=dist.get_world_size())}


@torch.no_grad()
def _load_run_and_save(cases):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    meshes = _meshes(ep=2)
    for case in cases:
        hf.save(model := _load(case, meshes[case.can_spread]), case.folder / "after")
        if case.loss is not None:
            model = hf.pool_router_loss(model) if case.is_pooled else model
            dist.all_reduce(loss := _run(model, TOKENS[dist.get_rank(), None], case.is_pooled).loss)
            assert float(loss) / 2 == pytest.approx(case.loss, rel=2e-5), case.folder.name
    dist.destroy_process_group()


def _own_parts(model, like):
    """Each parameter and buffer of `model`, as far as this rank holds that of `like`."""
    found, layouts = {}, like.state_dict()
    for name, each in (model.state_dict() | dict(model.named_buffers(remove_duplicate=False))).items():
        if isinstance(layout := layouts.get(name), DTensor) and not isinstance(each, DTensor):
            each = distribute_tensor(each, layout.device_mesh, layout.placements, src_data_rank=None)
        found[name] = each.to_local() if isinstance(each, DTensor) else each
    return found


@mock.patch("sparsemesh.moe.parallel.api.agree", mock.Mock())  # A fake group may gather garbage.
def _load_as_one_of_four(cases, rank):
    """Four ranks do not divide six experts, so FSDP2 cuts through each. Loading sends nothing, and needs no peers."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    try:
        meshes = _meshes(dp=2, ep=2)
        for case in cases:
            model = _load(case, meshes[case.can_spread])
            assert_same_bits(_own_parts(model, model), _own_parts(case.stock, model), case.folder.name)
    finally:
        dist.destroy_process_group()


def _files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("part", range(PARTS))
@torch.no_grad()
def test_every_family_loads_and_saves_from_pretraineds_bits(part, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # For tiny tensors, stock's threads cost more than the reading.
    cases, unbuilt = [], []
    for family in expert_families()[part::PARTS]:
        try:
            cases.append(_prepare(tmp_path / family))
        except CannotBuild as error:
            unbuilt.append(str(error))
    if not IS_OLD:  # All that this adds is how FSDP2 cuts a tensor.
        _load_as_one_of_four(cases, rank=part)
    torchrun(2, _load_run_and_save, cases)
    for case in cases:
        # `case.stock` is what `from_pretrained` makes of the first files, and so of any copy of them.
        if _files(case.folder / "after") != _files(case.folder / "before"):
            saved = type(case.stock).from_pretrained(case.folder / "after")
            assert_same_bits(tensors_of(saved), tensors_of(case.stock), case.folder.name)
    kinds = ("run" if each.loss else "spread" if each.can_spread else "under FSDP2 alone" for each in cases)
    print(dict(Counter(kinds)))
    assert unbuilt == [], "say in family_sizes.py how to build these"
