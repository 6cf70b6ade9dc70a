"""torch's own recipes for a transformer on four ranks. Each takes a device type and a folder, and returns tensors."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS = 16, 24
WHOLE = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
FROM_RANK_0 = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def feed_forward(self, x):
        return self.down(functional.gelu(self.up(self.between(x))))

    def forward(self, x):
        heads = self.qkv(self.before(x)).unflatten(2, (-1, 3, 4)).permute(3, 0, 2, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + checkpoint(self.feed_forward, x, use_reentrant=False)


def transformer(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), nn.Linear(WIDTH, WORDS))


def tokens(device, seed):
    return torch.randint(WORDS, (4, 8), generator=torch.Generator().manual_seed(seed)).to(device)


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def step(model, optimizer, batch):
    loss_of(model(batch), batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def whole(model):
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in model.state_dict().items()
    }


def sharded(model, mesh, **options):
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split(model, mesh, **head):
    """Tensor parallelism, with the norms on parts of the sequence."""
    columns, rows = tp.ColwiseParallel(input_layouts=Shard(1)), tp.RowwiseParallel(output_layouts=Shard(1))
    plan = {"0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
    plan |= {f"1.{name}": tp.SequenceParallel() for name in ("before", "between")}
    plan |= {"1.qkv": columns, "1.up": columns, "1.out": rows, "1.down": rows}
    return tp.parallelize_module(model, mesh, plan | {"2": tp.ColwiseParallel(input_layouts=Shard(1), **head)})


def resume_from_whole_state_dicts(device, folder):
    """As pytorch/examples' FSDP2 script does on its second run."""
    mesh, batch = init_device_mesh(device, (4,)), tokens(device, dist.get_rank())
    step(model := sharded(transformer(), mesh), optimizer := sgd(model), batch)
    saved = states.get_state_dict(model, optimizer, options=WHOLE)
    with torch.device("meta"):
        model = transformer()
    states.set_model_state_dict(sharded(model, mesh), saved[0], options=FROM_RANK_0)
    states.set_optimizer_state_dict(model, optimizer := sgd(model), saved[1], options=FROM_RANK_0)
    step(model, optimizer, batch)
    return whole(model)


def resume_on_another_mesh(device, folder):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(transformer(), mesh["tp"], output_layouts=Replicate()), mesh["dp"])
    step(model, optimizer := sgd(model), tokens(device, mesh.get_local_rank("dp")))
    dcp.save(dict(zip("mo", states.get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "2d")
    optimizer = sgd(model := sharded(transformer(1), mesh))
    dcp.load(
        state := dict(zip("mo", states.get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "2d"
    )
    states.set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    step(model, optimizer, tokens(device, dist.get_rank()))
    return whole(model)


def save_asynchronously(device, folder):
    mesh = init_device_mesh(device, (4,))
    model = sharded(transformer(), mesh, mp_policy=MixedPrecisionPolicy(torch.float64), reshard_after_forward=2)
    saving = dcp.async_save(model.state_dict(), checkpoint_id=folder / "async", process_group=dist.new_group())
    step(model, sgd(model), tokens(device, dist.get_rank()))
    saving.result()
    trained = whole(model)
    dcp.load(model.state_dict(), checkpoint_id=folder / "async")
    return trained, whole(model)


def load_a_file_into_shards(device, folder):
    """That script's other way to resume."""
    if dist.get_rank() == 0:
        torch.save(transformer(1).to(device).state_dict(), folder / "whole.pt")
    dist.barrier()
    with torch.device("meta"):
        model = transformer()
    sharded(model, mesh := init_device_mesh(device, (4,)))
    saved = torch.load(folder / "whole.pt", mmap=True, map_location="cpu")
    shards = {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in saved.items()}
    model.load_state_dict(shards, assign=True)
    step(model, sgd(model), tokens(device, dist.get_rank()))
    return whole(model)


def compute_the_loss_in_parallel(device, folder):
    model = split(transformer(), init_device_mesh(device, (4,)), use_local_output=False)
    with tp.loss_parallel():
        step(model, sgd(model), tokens(device, 0))
    return whole(model)


def redistribute(device, folder):
    mesh, x = init_device_mesh(device, (2, 2)), torch.arange(105.0).view(5, 7, 3)
    found = [distribute_tensor(x, mesh, [Shard(0), Shard(1)])]
    for placements in [Shard(2), Shard(1)], [Shard(2), Shard(0)], [Replicate(), Shard(1)], [Shard(1), Shard(1)]:
        found.append(found[-1].redistribute(placements=placements))
    part = DTensor.from_local(x.to(device) * dist.get_rank(), mesh, [Partial(), Partial()])
    return [each.to_local() + 0 for each in (*found, part.redistribute(placements=[Shard(1), Replicate()]))]


def shard_the_optimizer(device, folder):
    model = nn.parallel.DistributedDataParallel(transformer().to(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.9)
    step(model, optimizer, tokens(device, dist.get_rank()))
    optimizer.consolidate_state_dict()
    return whole(model), optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}


def run_a_pipeline(device, folder):
    rank, batch = dist.get_rank(), tokens(device, 0)
    part = transformer(rank)[(0, 1, 1, 2)[rank]].to(device)
    schedule = Schedule1F1B(PipelineStage(part, rank, 4, torch.device(device)), 4, loss_of)
    schedule.step(*[batch] * (rank == 0), target=batch if rank == 3 else None)
    return [parameter.grad for parameter in part.parameters()]


RECIPES = [
    resume_from_whole_state_dicts,
    resume_on_another_mesh,
    save_asynchronously,
    load_a_file_into_shards,
    compute_the_loss_in_parallel,
    redistribute,
    shard_the_optimizer,
    run_a_pipeline,
]
