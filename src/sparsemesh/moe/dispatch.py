"""Choosing the config and the backend of a pass."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from torch import Tensor

from sparsemesh.core.backends import hopper_runs, kernels_run, launching, without_autocast
from sparsemesh.core.devices import GPU, gpu_of
from sparsemesh.moe.backends.interface import Backend
from sparsemesh.moe.backends.torch import TorchBackend
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig, MoEShape, from_numbers
from sparsemesh.moe.problem import WHOLE, Chunk, Routing
from sparsemesh.moe.weights import Experts
from sparsemesh.tuning.lookup import Op

Result = TypeVar("Result")


def shape_of(experts: Experts[Tensor], rows: int, grads: Experts[Tensor | None] | None = None) -> MoEShape:
    """What a config is chosen by. Backward gives the `grads` that it fills."""
    rank = 0
    if (
        grads is not None
        and experts.lora_scales is not None
        and all(t is None for t in (*grads.gate_up.parts, grads.down.values))
    ):
        rank = max(0 if a is None else a.shape[1] for a in (experts.gate_up.a, experts.down.a))
    if experts.columns is None:
        return MoEShape(rows, *experts.sizes, experts.down.values.element_size(), rank)
    found = experts.gate_up.format or experts.down.format
    return MoEShape(rows, *experts.sizes, experts.dtype.itemsize, format=found.name if found else "", fp8=experts.fp8)


@cache
def _kernels() -> tuple[Any, Any]:
    """Triton is loaded at the first launch."""
    from sparsemesh.moe.backends.hopper.steps import HopperBackend
    from sparsemesh.moe.backends.triton.steps import TritonBackend

    return HopperBackend, TritonBackend


def launch(
    sequence: Callable[[Backend], Result], experts: Experts[Tensor], routing: Routing, chunk: Chunk, gpu: GPU,
    config: ForwardConfig | BackwardConfig,
) -> Result:  # fmt: skip
    """Run on the Hopper kernels if the config asks for them and they can take the layer, and else on Triton's."""
    hopper, triton = _kernels()
    backend = config.hopper and hopper(experts, routing, chunk, config, gpu)
    if not (backend and backend.can_take(isinstance(config, BackwardConfig)) and hopper_runs("fused_moe", gpu)):
        backend = triton(experts, routing, chunk, config, gpu)
    result = sequence(backend)
    backend.finish()
    return result


def run(
    op: Op[Any, Any], sequence: Callable[[Backend], Result], experts: Experts[Tensor], routing: Routing,
    config: Sequence[int], chunk: Chunk = WHOLE, grads: Experts[Tensor | None] | None = None,
) -> Result:  # fmt: skip
    """Run a sequence of steps, which must be safe to start again. An empty `config` is chosen here."""
    device, is_parallel = routing.offsets.device, chunk.is_parallel
    if not kernels_run("ExpertParallel" if is_parallel else "fused_moe", device, experts.dtype):
        if not config:
            op.from_environment()  # A malformed setting should show on the laptop, not first on the cluster.
        with without_autocast(device):
            return sequence(TorchBackend(experts, routing, chunk))
    gpu, shape = gpu_of(device), shape_of(experts, chunk.usual_rows or routing.slot_of_row.shape[0], grads)
    with launching(device):
        kind: Any = op.config_type
        on_kernels = partial(launch, sequence, experts, routing, chunk, gpu)
        return op.run(on_kernels, shape, gpu, from_numbers(kind, *config), multi_rank=is_parallel)
