"""A rank's activations under context parallelism, on the simulator: `python benchmarks/context_memory.py FILE`.

It needs no GPU, and takes about ten minutes.
"""

import copy
import gc
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from sparsemesh import hf
from sparsemesh.hf.experts.forward import experts_of
from sparsemesh.hf.parallel.layout import make_mesh
from sparsemesh.sim import load_topology
from sparsemesh.sim.api import run_job
from sparsemesh.sim.compute.routing import Assumption
from sparsemesh.sim.planner.depth import depths_of
from sparsemesh.sim.ranks.rank import Terms
from sparsemesh.tools.bench.command import new_result, save
from sparsemesh.trial.recipe import checkpoint_layers

FAMILY, TOKENS, RANKS = "qwen3_5_moe_text", 16384, (2, 8)
"""The family's default config has the sizes of Qwen3.5-35B-A3B."""


def activations(config: Any, tokens: int, ranks: int, checkpointing: bool, frozen: bool) -> int:
    """The peak of the decoder's forward and backward, above its weights and their gradients. Rank 0 stands for all.

    The head is left out. Its logits fall exactly with the ranks, and are so large that they would hide what does not.
    Unless the experts are `frozen`, the peak includes one layer's gradients of them, before they are accumulated.
    """

    def program() -> int:
        with torch.device("cuda"):
            options = {"dtype": torch.bfloat16, "experts_implementation": "sparsemesh"}
            decoder = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).train().model
        hf.parallelize(decoder, mesh := make_mesh("cuda", 1, ranks, 1))
        if checkpointing:
            checkpoint_layers(decoder)
        for experts in experts_of(decoder):
            experts.requires_grad_(not frozen)
        for parameter in (each for each in decoder.parameters() if each.requires_grad):
            parameter.grad = torch.zeros_like(parameter)
        batch = {"input_ids": torch.zeros(1, tokens, dtype=torch.int64, device="cuda")}
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        decoder(**hf.shard_batch(batch, mesh)).last_hidden_state.sum().backward()
        return torch.cuda.max_memory_allocated() - resting

    topology = load_topology("h100-8")
    roomy = topology.model_copy(update={"device": topology.device.model_copy(update={"memory": 2.0**62})})
    return run_job(program, roomy, ranks, Terms(False, Assumption("even"), True, 128 * tokens)).returns[0]


def main(output: Path) -> None:
    """Write the result to `output`."""
    with torch.device("meta"):
        depths = depths_of(AutoModelForCausalLM.from_config(config := AutoConfig.for_model(FAMILY)))
    result = new_result("context-memory", torch.device("cpu"), output)
    result |= {"family": FAMILY, "layers": config.num_hidden_layers, "tokens": TOKENS, "rows": []}
    gc.freeze()
    for frozen, checkpointing, ranks in product((True, False), (False, True), RANKS):
        peaks = [activations(each, TOKENS, ranks, checkpointing, frozen) for each in depths.configs]
        row = {"frozen": frozen, "checkpointing": checkpointing, "ranks": ranks}
        row |= {"bytes": int(np.dot(depths.weights, peaks))}
        result["rows"].append(row)
        print(row, flush=True)
    save(result, output)


if __name__ == "__main__":
    typer.run(main)
