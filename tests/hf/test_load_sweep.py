"""Every family that has experts, on a mesh, against `from_pretrained`: its bits, its step, and its saved copy."""

import pytest
import torch
import torch.distributed as dist
from families import CannotBuild, expert_families, tiny
from hf.spread import assert_same_bits, empty_like, mesh_of, tensors_of

from sparsemesh import hf, simulate
from sparsemesh.hf.experts import experts_of
from sparsemesh.hf.gates import find_gate
from sparsemesh.hf.router_loss import has_router_loss

pytestmark = [pytest.mark.usefixtures("plain_cpu"), pytest.mark.filterwarnings("ignore:sparsemesh.*unfused")]
TOKENS = torch.randint(3, 30, (2, 12), generator=torch.Generator().manual_seed(0))


def run(model, tokens, is_pooled):
    return model(
        input_ids=tokens, labels=tokens, use_cache=False, **{"output_router_logits": True} if is_pooled else {}
    )


@pytest.mark.parametrize("family", expert_families())
@torch.no_grad()
def test_it_loads_and_saves_from_pretraineds_bits(family, tmp_path, record_property):
    try:
        source = tiny(family, experts=6)
    except CannotBuild as error:
        pytest.skip(str(error))
    source.save_pretrained(tmp_path / "before")
    stock = type(source).from_pretrained(tmp_path / "before", experts_implementation="eager")
    expected, can_spread = tensors_of(stock), (modules := experts_of(stock)) and all(map(find_gate, modules))
    try:
        is_pooled = has_router_loss(stock) and run(stock, TOKENS, True).router_logits is not None
        loss = float(run(stock, TOKENS, is_pooled).loss) if can_spread else None
    except Exception:  # It needs more than text.
        loss = None
    record_property("outcome", "FSDP2 alone" if not can_spread else "spread" if loss is None else "spread and run")

    def place(mesh):
        model = hf.parallelize(empty_like(stock), mesh) if can_spread else empty_like(stock)
        if family != "diffusion_gemma":
            return hf.fully_shard(model, mesh).eval()
        with pytest.raises(ValueError, match="in another layer"):
            hf.fully_shard(model, mesh)
        return model.eval()

    def on_two():
        mesh = mesh_of(ep=2) if can_spread else mesh_of(dp=2)
        hf.load(model := place(mesh), tmp_path / "before")
        assert_same_bits(tensors_of(model), expected)
        hf.save(model, tmp_path / "after")
        if loss is not None:
            model = hf.pool_router_loss(model) if is_pooled else model
            return float(run(model, TOKENS[dist.get_rank(), None], is_pooled).loss)

    def on_four():
        """They do not divide the six experts, so FSDP2 cuts through each one's rows."""
        mesh = mesh_of(dp=2, ep=2) if can_spread else mesh_of(dp=4)
        hf.load(model := place(mesh), tmp_path / "before")
        return tensors_of(model)

    losses = simulate(on_two, "h100-8", ranks=2).returns
    assert loss is None or sum(losses) / 2 == pytest.approx(loss, rel=2e-5)
    assert_same_bits(simulate(on_four, "h100-8", ranks=4).returns[-1], expected)
    assert_same_bits(tensors_of(type(stock).from_pretrained(tmp_path / "after")), expected)
