"""One training step on one split, simulated on shapes alone."""

import copy
import gc
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from sparsemesh.hf.parallel.spreading import spread
from sparsemesh.hf.patching import set_fp8
from sparsemesh.hf.sparse.patching import convert, survey
from sparsemesh.moe.quantized.rounding import quantize
from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.sim.api import run_job
from sparsemesh.sim.compute.routing import Assumption
from sparsemesh.sim.compute.shapes import MOST_KEPT
from sparsemesh.sim.mesh.topology import Topology
from sparsemesh.sim.planner.depth import Depths
from sparsemesh.sim.planner.stretches import Figures, Stretches
from sparsemesh.sim.ranks.rank import Terms
from sparsemesh.sim.result import Result
from sparsemesh.trial.adapter import with_adapter
from sparsemesh.trial.models import empty_model, head_for
from sparsemesh.trial.packed import Shape, fill_packed
from sparsemesh.trial.recipe import checkpoint_layers
from sparsemesh.trial.split import Split
from sparsemesh.trial.step import Learner, in_one_dtype, make_optimizer

HOST_SECONDS = 26e-6
"""For each op that reaches torch's dispatcher, views included. Fitted to small batches on two H100s' hosts."""


@dataclass(frozen=True)
class Recipe:
    """What all splits have in common."""

    batch_size: int
    """The sequences of one step, on all ranks together."""
    seq_len: int
    checkpointing: bool = False
    master_weights: bool = False
    host_seconds: float = HOST_SECONDS
    lora: int | None = None
    """The rank of an adapter on attention and experts, which is then all that learns."""
    format: str | None = None
    """That of frozen, quantized experts."""
    fp8: bool = False
    """Whether those round their activations to FP8."""

    def tokens_at_once(self, split: Split, passes: int) -> int:
        """Those of one rank in one pass."""
        return self.batch_size // split.readers // passes * -(-self.seq_len // split.cp)


class Prediction(NamedTuple):
    """For one step and one device."""

    seconds: float
    compute: float
    exposed: float
    """The seconds of communication with nothing computed beside it. In the rest, the device waits for its host."""
    peak_bytes: int
    resting_bytes: int
    """Before a pass: the weights, the optimizer's state, and the gradients of any earlier passes."""
    notes: list[str]


def _unfilled(format: str, shape: Shape) -> QuantizedWeight:
    like = quantize(torch.empty(shape, device="meta"), format)
    data, scales = (torch.empty_like(each, device="cuda") for each in (like.data, like.scales))
    return QuantizedWeight(data, scales, format, shape)


def _make_model(config: Any, dtype: torch.dtype, format: str | None) -> Any:
    if format:
        return fill_packed(empty_model(config, dtype), torch.device("cuda"), partial(_unfilled, format))
    with torch.device("cuda"):
        return head_for(config).from_config(config, dtype=dtype, experts_implementation="sparsemesh")


def _choose_by_topk(router: Any, _: object, out: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    logits, weights, indices = out
    return logits, weights, logits.topk(indices.shape[-1]).indices


def _as_users_run_it(model: Any, fp8: bool) -> Any:
    """The checks of `patch` need values, so they are for the skeleton outside."""
    if decoders := survey(model)[0]:
        convert(model, decoders)
    set_fp8(model, fp8)
    # DeepSeek-V4's first layers look their experts up in a table, which is empty without its checkpoint.
    for router in (each for each in model.modules() if hasattr(each, "tid2eid")):
        router.register_forward_hook(_choose_by_topk)
    return model


def make_learner(config: Any, split: Split, recipe: Recipe) -> Learner:
    """On a simulated rank. One device alone has no FSDP2, as in the trial, unless it has weights to cast."""
    dtype = torch.float32 if recipe.master_weights else torch.bfloat16
    model = _as_users_run_it(_make_model(copy.deepcopy(config), dtype, recipe.format), recipe.fp8).train()
    mesh = split.mesh("cuda") if split.ranks > 1 or recipe.master_weights else None
    if recipe.checkpointing:
        checkpoint_layers(model)
    elif recipe.lora:
        model.enable_input_require_grads()  # So that the first layer's backward is like the others'.
    if recipe.lora:
        model = with_adapter(model, recipe.lora, in_float32=mesh is None).get_base_model()
    if mesh:
        options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, dtype)} if recipe.master_weights else {}
        spread(in_one_dtype(model, dtype), mesh, **options)
    return Learner(model, make_optimizer(model, "AdamW", 1e-5), mesh)


def _fill_gradients(model: Any) -> None:
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None


def warm_up(learner: Learner) -> None:
    """Do what only a first step does, for far less than a step's cost."""
    for module in learner.model.modules():
        if isinstance(module, FSDPModule):  # Its first gathering takes the host longer.
            module.unshard()
            module.reshard()
    _fill_gradients(learner.model)
    learner.update()  # It makes the optimizer's state.


def _program(config: Any, split: Split, recipe: Recipe, passes: int) -> Stretches:
    """A step's last pass, and its update."""
    warm_up(learner := make_learner(config, split, recipe))
    if passes > 1:
        _fill_gradients(learner.model)
    batch = torch.zeros(1, recipe.seq_len, dtype=torch.int64, device="cuda").expand(recipe.batch_size // passes, -1)
    gc.collect()
    torch.cuda.synchronize()
    stretches = Stretches(learner.model)
    learner.backward(batch)
    stretches.mark()
    learner.update()
    stretches.mark()
    return stretches


def simulate_step(config: Any, topology: Topology, split: Split, recipe: Recipe, passes: int) -> Result:
    """Rank 0 stands for all, and has all the memory that it asks for."""
    roomy = topology.model_copy(update={"device": topology.device.model_copy(update={"memory": 2.0**62})})
    # The routing has to keep its values, and so do the labels of whole sequences.
    kept = max(MOST_KEPT, 8 * max(16, split.ep, split.cp) * recipe.tokens_at_once(split, passes))
    program = partial(_program, config, split, recipe, passes)
    return run_job(program, roomy, split.ranks, Terms(False, Assumption("even"), True, kept, recipe.host_seconds))


def predict(depths: Depths, topology: Topology, split: Split, recipe: Recipe, passes: int = 1) -> Prediction:
    """A rank takes its sequences in so many `passes`, and accumulates their gradients."""
    results = [simulate_step(config, topology, split, recipe, passes) for config in depths.configs]
    whole = Figures(*np.tensordot(depths.weights, [each.returns[0].figures(each.op_log) for each in results], axes=1))
    # The loss gives the host a lead, which lasts through a few layers' backward. In a deep model it may run out.
    whole.seconds[1] += max(whole.host[:2].sum() - whole.seconds[:2].sum(), 0)
    seconds, compute, exposed = (float(each @ [passes, passes, passes, 1]) for each in whole[:3])
    resting = np.dot(depths.weights, [each.returns[0].resting for each in results])
    return Prediction(seconds, compute, max(exposed, 0), int(whole.peak.max()), int(resting), results[-1].notes)
