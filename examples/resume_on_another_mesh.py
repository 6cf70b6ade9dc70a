"""Train on a mesh, and after being killed go on from the last whole checkpoint, on a mesh of any other shape.

torchrun --nproc-per-node 4 examples/resume_on_another_mesh.py checkpoints --ep 2 --cp 2    # Kill it midway.
torchrun --nproc-per-node 2 examples/resume_on_another_mesh.py checkpoints --ep 2

It takes a GPU for each rank if there are enough, and else the CPU. All ranks must see the same folder.
"""

from packages import require

require("transformers")

import argparse
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from sparsemesh import hf

CONFIG = Qwen3MoeConfig(
    vocab_size=256, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1,
    num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, output_router_logits=True, use_cache=False,
)  # fmt: skip
BATCH_SIZE = 8
WINDOWS = torch.tensor(list(topics["specialnames"].encode())).unfold(0, 64, 1)


def batch_of(step: int) -> torch.Tensor:
    """It depends on the step alone, so a resumed run reads what the first would have."""
    return WINDOWS[torch.randint(len(WINDOWS), (BATCH_SIZE,), generator=torch.Generator().manual_seed(step))]


def save(folder: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """A checkpoint gets its name only once every rank has written its part."""
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "unfinished", ignore_errors=True)
    dist.barrier()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "unfinished")
    if dist.get_rank() == 0:
        (folder / "unfinished").rename(folder / f"step-{step}")


def resume(folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the last checkpoint, if there is one, and return how many steps are done. Each rank reads its own shards."""
    numbers = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    if done := max((int(number) for number in numbers if number.isdecimal()), default=0):
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=folder / f"step-{done}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return done


def train(folder: Path, dp: int, ep: int, cp: int, steps: int, every: int) -> None:
    """One rank's program."""
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dp, cp, ep), mesh_dim_names=("dp", "cp", "ep"))
    torch.manual_seed(0)
    model = hf.parallelize(AutoModelForCausalLM.from_config(CONFIG).to(device), mesh)
    hf.fully_shard(model, mesh)
    hf.pool_router_loss(model, mesh)  # Or the loss would depend on the mesh.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    reader = mesh["dp"].get_local_rank() * ep + mesh["ep"].get_local_rank()

    for step in range(resume(folder, model, optimizer) + 1, steps + 1):
        tokens = batch_of(step).chunk(dp * ep)[reader].to(device)
        loss = model(**hf.shard_batch({"input_ids": tokens, "labels": tokens}, mesh)).loss
        loss.backward()
        hf.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / mesh.size())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean:.6f}", flush=True)
        if step % every == 0:
            save(folder, step, model, optimizer)
    dist.destroy_process_group()


def main(arguments: list[str] | None = None) -> None:
    """Check the arguments, and train."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    for name, default in {"ep": 1, "cp": 1, "steps": 100, "every": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    given, ranks = parser.parse_args(arguments), int(os.environ.get("WORLD_SIZE", 0))
    if not ranks:
        parser.error("start this with torchrun")
    if min(given.ep, given.cp, given.every) < 1 or ranks % (given.ep * given.cp) or BATCH_SIZE % (ranks // given.cp):
        parser.error(
            f"give positive sizes, with ep x cp dividing the {ranks} ranks, and ranks / cp dividing {BATCH_SIZE}"
        )
    train(given.folder, ranks // (given.ep * given.cp), given.ep, given.cp, given.steps, given.every)


if __name__ == "__main__":
    main()
