"""Running the files in examples/, here or on a rank, and seeing what they did."""

import os
import runpy
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsemesh import hf
from sparsemesh.hf.experts import forward
from sparsemesh.moe.parallel.sharded import is_sharded

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS, LAYERS = 2, 2


def load(name):
    """The example's globals, with its folder on the path as when it is a script."""
    with patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))


class Training(NamedTuple):
    losses: list
    norms: list
    gradients: dict
    """As the last step's optimizer got them."""
    fused_calls: int
    router_losses: int
    sharded: bool
    model: torch.nn.Module


def train(main, *arguments, bf16=False):
    """Run two short steps of a fine-tuning example. LoRA's A has no gradient in the first."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    gradients = {}

    def keep(optimizer, *_):
        for each in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            gradients[each] = (each.grad.full_tensor() if is_sharded(each) else each.grad).cpu().clone()

    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(keep))
        stack.enter_context(patch.dict(os.environ))  # Trainer leaves its settings there.
        stack.enter_context(patch("torch.cuda.is_bf16_supported", lambda *_, **__: bf16))
        fused = stack.enter_context(patch.object(forward, "fused_moe", wraps=forward.fused_moe))
        balance = patch.object(qwen, "load_balancing_loss_func", wraps=qwen.load_balancing_loss_func)
        router = stack.enter_context(balance)
        trainer = main([*map(str, ("--steps", STEPS, "--seq-len", 16, *arguments))])
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    by_name = {name: gradients[each] for name, each in trainer.model.named_parameters() if each.requires_grad}
    losses, norms = ([float(entry[key]) for entry in steps] for key in ("loss", "grad_norm"))
    return Training(
        losses, norms, by_name, fused.call_count, router.call_count, all(map(is_sharded, gradients)), trainer.model
    )


def assert_same(ours, stock, tolerance=1e-3):
    torch.testing.assert_close((ours.losses, ours.norms), (stock.losses, stock.norms), rtol=tolerance / 10, atol=0)
    assert ours.gradients.keys() == stock.gradients.keys()
    for name, theirs in stock.gradients.items():
        assert (ours.gradients[name] - theirs).norm() < tolerance * theirs.norm(), name


def act_as_torchrun(device):
    """Give a rank of ours torchrun's variables."""
    rank, size, gpu = str(dist.get_rank()), str(dist.get_world_size()), str(device.index or 0)
    os.environ.update(RANK=rank, LOCAL_RANK=gpu, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")


def _let_accelerate_shard_on_the_cpu():
    """Without our `ParallelismConfig`, it does that only on GPUs."""
    from accelerate.state import AcceleratorState

    from sparsemesh.hf.parallel.trainer.accelerator import keep_plugin

    start = AcceleratorState.__init__

    def start_sharding(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        keep_plugin(self, fsdp_plugin)

    AcceleratorState.__init__ = start_sharding


def _is_saved(run, folder):
    from transformers import AutoModelForCausalLM

    trained = {name: each.full_tensor().cpu() for name, each in run.model.named_parameters()}
    dist.barrier()
    saved = AutoModelForCausalLM.from_pretrained(folder)
    return all(torch.equal(each, trained[name]) for name, each in saved.named_parameters())


def train_sharded(folder, rank):
    """A rank's body: the FSDP2 example on stock experts, on ours, and on ours spread over the ranks."""
    act_as_torchrun(rank.device)
    _let_accelerate_shard_on_the_cpu()
    main = load("finetune_fsdp2")["main"]
    # To tokenize the whole default text would take longer than each run.
    (text := folder / f"text{dist.get_rank()}").write_text(topics["assignment"], encoding="utf-8")
    run = partial(train, main, "--text", text)
    rank.begin("stock")
    stock = run("--experts", "eager")
    rank.begin("ours")
    ours = run("--save", folder / "ours")
    assert_same(ours, stock)
    clipped = float(torch.stack([each.norm() for each in ours.gradients.values()]).norm())
    rank.tell((ours.sharded, stock.fused_calls, ours.fused_calls, ours.router_losses, ours.norms[-1], clipped))

    rank.begin("spread")
    mesh = init_device_mesh(rank.device.type, (dist.get_world_size(),), mesh_dim_names=("ep",))
    trainer = main.__globals__["Trainer"]

    def on_the_mesh(model, *arguments, **options):
        hf.fully_shard(hf.parallelize(model.to(rank.device), mesh, transport="collectives"), mesh)
        return trainer(model, *arguments, **options)

    main.__globals__["Trainer"] = on_the_mesh
    spread = run("--save", folder / "spread")
    assert_same(spread, stock)
    rank.tell((_is_saved(ours, folder / "ours"), _is_saved(spread, folder / "spread")))
