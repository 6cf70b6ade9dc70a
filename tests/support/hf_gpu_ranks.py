"""What the ranks of `test_gpu` run."""

import pytest
import torch
import torch.distributed as dist
from spread_models import mesh_of, spread
from torch.distributed.fsdp import CPUOffloadPolicy
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh import hf

TOKENS = torch.randint(3, 30, (4, 24), generator=torch.Generator().manual_seed(0))


def load_step_and_save(folder, rank):
    mesh, places = mesh_of(rank.device.type, dp=2, ep=2), {}
    offload = CPUOffloadPolicy(pin_memory=rank.device.type == "cuda")
    for name, options in {"resident": {}, "offloaded": {"offload_policy": offload}}.items():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "before"))
        optimizer = torch.optim.SGD(spread(model, mesh, **options).parameters(), lr=1, foreach=False)
        tokens = TOKENS[dist.get_rank(), None].to(rank.device)
        for _ in range(2):  # The second time over weights that have been trained.
            hf.load(model, folder / "before")
            hf.save(model, folder / name / "loaded")
            optimizer.zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
        hf.save(model, folder / name / "trained")
        places[name] = {each.to_local().device.type for each in model.parameters()}
    rank.tell(places)


def padded(device):
    mask = torch.arange(24) < torch.tensor([[24], [9], [20], [3]])
    batch = {"input_ids": TOKENS, "attention_mask": mask.long(), "labels": TOKENS.masked_fill(~mask, -100)}
    return {name: each.to(device) for name, each in batch.items()}


def context_parallel_steps(folder, rank):
    mesh, batch = mesh_of(rank.device.type, cp=2), padded(rank.device)
    model = hf.fully_shard(hf.parallelize(AutoModelForCausalLM.from_pretrained(folder), mesh), mesh)
    for _ in range(2):
        model(**hf.shard_batch(batch, mesh)).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    loss = model(**hf.shard_batch(batch, mesh)).loss
    torch.cuda.set_sync_debug_mode("default")
    loss.backward()
    refusals = []
    for name, changed in {
        "input_ids": batch["input_ids"] + dist.get_rank(),
        "attention_mask": 1 - batch["attention_mask"],
    }.items():
        with pytest.raises(ValueError, match=r"`cp`|context parallelism") as refusal:
            model(**hf.shard_batch(batch | {name: changed}, mesh))
        refusals.append(str(refusal.value))
    rank.tell((loss.item(), refusals))
