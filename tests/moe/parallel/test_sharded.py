"""`MoE` with its experts spread: DTensors, FSDP2 and checkpoints, in the simulator."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from sparsemesh import ExpertParallel, MoE, simulate
from sparsemesh.sim import RankError

pytestmark = pytest.mark.usefixtures("plain_cpu")
TOKENS = torch.randn(4, 6, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def build(parallel=None, device=None):
    return MoE(
        16, 8, 8, 2, bias=True, shared_intermediate_size=8, parallel=parallel, device=device, dtype=torch.float64
    )


def whole_state(layer):
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in layer.state_dict().items()
    }


def spread_like(model, parallel):
    layer = build(parallel)
    layer.load_state_dict(
        {
            name: distribute_tensor(model.state_dict()[name], own.device_mesh, own.placements, src_data_rank=None)
            if isinstance(own, DTensor)
            else model.state_dict()[name]
            for name, own in layer.state_dict().items()
        }
    )
    return layer


def train(layer, x):
    """Not Adam, which would hide a gradient of the wrong scale."""
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    for _ in range(2):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()
    return whole_state(layer)


@pytest.mark.filterwarnings("error:FSDP2-wrapped module")
@pytest.mark.parametrize("replicas", [1, 2])
def test_training_beside_fsdp2_is_one_devices(replicas):
    model = build()

    def program():
        everyone = init_device_mesh("cuda", (4,))
        mesh = init_device_mesh("cuda", (replicas, 4 // replicas), mesh_dim_names=("dp", "ep"))
        layer = spread_like(model, ExpertParallel(8, group=mesh["ep"]))
        if replicas == 1:
            fully_shard(layer, mesh=everyone, ignored_params=set(layer.parameters(recurse=False)))
        else:
            fully_shard(layer.router, mesh=everyone)
            fully_shard(layer.shared, mesh=everyone)
            fully_shard(layer, mesh=mesh["dp"])
        return train(layer, TOKENS[dist.get_rank()])

    torch.testing.assert_close(simulate(program, "h100-8", ranks=4).returns[3], train(copy.deepcopy(model), TOKENS))


def test_a_checkpoint_loads_at_another_group_size_and_on_one_device(tmp_path):
    def saving():
        torch.manual_seed(0)
        layer = copy.deepcopy(build(ExpertParallel(8)))
        dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
        return whole_state(layer)

    def loading():
        layer = build(ExpertParallel(8), "meta").to_empty(device="cuda")
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
        return layer.down.to_local().shape[0], layer(TOKENS[0]).detach()

    alone, saved = build(), simulate(saving, "h100-8", ranks=4).returns[0]
    assert len(saved["down"].unique(dim=0)) == 8, "ranks with one seed must not draw the same experts"
    dcp.load(alone.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(alone.state_dict(), saved)
    torch.testing.assert_close(simulate(loading, "h100-8", ranks=2).returns, [(4, alone(TOKENS[0]).detach())] * 2)


def replicated():
    layer = build(ExpertParallel(8))
    layer.down = torch.nn.Parameter(layer.down.redistribute(placements=[Replicate()]))
    layer(TOKENS[0])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (replicated, r"down is a DTensor .* must be Shard\(0\)"),
        (lambda: build(ExpertParallel(4)), "parallel was made for 4 experts"),
        (lambda: build(dist.group.WORLD), "parallel must be a sparsemesh.ExpertParallel"),
    ],
)
def test_a_mistake_is_named(program, message):
    with pytest.raises(RankError, match=message):
        simulate(program, "h100-8", ranks=2)
