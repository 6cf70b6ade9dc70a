"""Every family that has experts, on a mesh, against `from_pretrained`: its bits, loss, gradients and saved copy.

The ranks are processes on gloo, since the simulator, which times every op, takes several times as long.
"""

from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import family_table
import pytest
import torch
import torch.distributed as dist
import transformers
from families import CannotBuild, expert_families, skeleton, tiny
from forked import needs_fork, torchrun
from packaging.version import Version
from spread_models import assert_close, assert_same_bits, empty_like, gradients, mesh_of, tensors_of
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from sparsemesh import hf
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.parallel.router_loss import has_router_loss
from sparsemesh.hf.quantized.routes import conversions_of

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh")]
IS_OLD = Version(transformers.__version__) < Version("5.27")
TOKENS = torch.randint(3, 30, (2, 12), generator=torch.Generator().manual_seed(0))
PARTS = 4
"""The families of a part share their ranks. Each part plays another of four."""
LIMITS = {"bailing_hybrid": "expert_swiglu_limit_list", "step3p7": "swiglu_limits"}
"""These have a limit for each layer, and none by default."""


class Case(NamedTuple):
    folder: Path
    stock: Any
    can_spread: bool
    is_pooled: bool
    loss: float | None


def _run(model, tokens, **options):
    if model.config.model_type == "diffusion_gemma":  # It would draw these.
        options["decoder_input_ids"] = tokens
    return model(input_ids=tokens, labels=tokens, use_cache=False, **options)


def _backward(model, tokens, is_pooled):
    """The loss, and whether there were router logits. For a model without a loss, any mean over tokens will do."""
    out = _run(model, tokens, output_router_logits=True) if is_pooled else _run(model, tokens)
    loss = out.loss if "loss" in out else out[0].cos().mean()
    # A release changes nothing of ours in backward, and a text decoder has its own inside the model around it.
    if not IS_OLD and not model.config.model_type.endswith("_text"):
        loss.backward()
    return loss.detach(), "router_logits" in out


def _prepare(folder):
    settings = {}
    if name := LIMITS.get(folder.name):
        settings[name] = [0.5] * skeleton(folder.name).config.get_text_config().num_hidden_layers
    (source := tiny(folder.name, experts=6, **settings)).save_pretrained(folder / "before")
    stock = type(source).from_pretrained(folder / "before", experts_implementation="eager")
    # Qwen3-Omni has no forward. Its thinker is a family of its own.
    if not (can_spread := bool(experts_of(stock))) or folder.name == "qwen3_omni_moe":
        return Case(folder, stock, can_spread, False, None)
    loss, has_logits = _backward(stock, TOKENS, is_pooled := has_router_loss(stock))
    if is_pooled and not has_logits:  # Its loss may have a term that we cannot pool.
        stock.zero_grad()
        loss, is_pooled = _backward(stock, TOKENS, False)[0], False
    return Case(folder, stock, can_spread, is_pooled, float(loss))


def _load(case, mesh):
    model = hf.parallelize(empty_like(case.stock), mesh) if case.can_spread else empty_like(case.stock)
    if case.folder.name == "diffusion_gemma":
        with pytest.raises(ValueError, match="in another layer"):
            hf.fully_shard(model, mesh)
    elif not (IS_OLD and case.can_spread):  # FSDP2 is torch's, and test_load.py has it under both releases.
        hf.fully_shard(model, mesh)
    hf.load(model, case.folder / "before")
    return model.eval()


def _meshes(**sizes):
    """For a model that can be spread, and for one that cannot."""
    return {True: mesh_of("cpu", **sizes), False: mesh_of("cpu", dp=dist.get_world_size())}


def _check_gradients(model, case):
    """Each of the two ranks checks its own part, since gathering would take longer than backward."""
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    expected = gradients(case.stock)
    for name, grad in found.items():
        if isinstance(grad, DTensor):
            found[name] = grad.to_local()
            parts = expected[name].tensor_split(grad.device_mesh.size(), grad.placements[-1].dim)
            expected[name] = parts[dist.get_rank() % len(parts)]
        else:  # Neither FSDP2 nor the experts have averaged it.
            dist.all_reduce(grad.div_(2))
    assert_close(found, expected, case.folder.name, 1e-3)


def _load_run_and_save(cases):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    meshes = _meshes(ep=2)
    for case in cases:
        hf.save(model := _load(case, meshes[case.can_spread]), case.folder / "after")
        if case.loss is not None:
            model = hf.pool_router_loss(model) if case.is_pooled else model
            dist.all_reduce(loss := _backward(model, TOKENS[dist.get_rank(), None], case.is_pooled)[0])
            assert float(loss) / 2 == pytest.approx(case.loss, rel=2e-5), case.folder.name
            _check_gradients(model, case)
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
@torch.no_grad()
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


def _one_of_each_layout(cases):
    """The smallest of the families whose experts have the same tensors, and whose checkpoints take the same steps."""

    def layout(model):
        steps = (getattr(each, "operations", ()) for each in conversions_of(model))
        steps = {tuple((type(step), getattr(step, "dim", None)) for step in each) for each in steps}
        tensors = {(name, each.dim()) for experts in experts_of(model) for name, each in experts.named_parameters()}
        return frozenset(steps | tensors)

    by_size = sorted(cases, key=lambda case: len(case.stock.state_dict()), reverse=True)
    return list({layout(case.stock): case for case in by_size}.values())


def _files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.families
@pytest.mark.parametrize("part", range(PARTS))
def test_every_family_loads_and_saves_from_pretraineds_bits(part, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # For tiny tensors, stock's threads cost more than the reading.
    cases, unbuilt = [], []
    for family in expert_families()[part::PARTS]:
        try:
            cases.append(_prepare(tmp_path / family))
        except CannotBuild as error:
            unbuilt.append(str(error))
    if not IS_OLD:  # All that this adds is how FSDP2 cuts a tensor.
        # In this process, DTensor would cache the mesh with this rank's place in it, for later forks to inherit.
        torchrun(1, _load_as_one_of_four, _one_of_each_layout(cases), part)
    torchrun(2, _load_run_and_save, cases)
    for case in cases:
        # `case.stock` is what `from_pretrained` makes of the first files, and so of any copy of them.
        if _files(case.folder / "after") != _files(case.folder / "before"):
            saved = type(case.stock).from_pretrained(case.folder / "after")
            assert_same_bits(tensors_of(saved), tensors_of(case.stock), case.folder.name)
    kinds = ("run" if each.loss else "spread" if each.can_spread else "under FSDP2 alone" for each in cases)
    print(dict(Counter(kinds)))
    assert unbuilt == [], "say in family_sizes.py how to build these"
    family_table.hold(family_table.EP, {case.folder.name: case.can_spread for case in cases})
