"""A share's waves on the Hopper kernels, which are `fused_moe`'s. Their scheduler skips the other waves' rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch, pipeline
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View, view, views
from sparsemesh.moe.backends.hopper import gemms
from sparsemesh.moe.backends.hopper.gemms import ActivationGrads, Parameters, Rows
from sparsemesh.moe.backends.hopper.passes import gathered, new_counters, readable_rows, viewed
from sparsemesh.moe.backends.triton.passes import in_expert_order
from sparsemesh.moe.backends.triton.reductions import bias_gradients
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.parallel.share.portable import weight_gradients
from sparsemesh.moe.parallel.share.problem import RowGradients, Seats, Stint
from sparsemesh.moe.problem import Gradients, Wave


class _Grid(NamedTuple):
    """Where the products of one plan run, and on which rows."""

    offsets: View
    counters: View | None
    wave: Wave
    seats: Seats
    config: HopperConfig
    gpu: GPU

    def launches(self, work: list[pipeline.GroupedGemm], is_last: bool = False) -> list[Launch]:
        """Beside transfers no product starts early: it would sit on the SMs that were left for them."""
        cluster, count = self.config.cluster, self.seats.afterwards if is_last else self.seats.beside_transfers
        gpu = self.gpu._replace(sms=max(count, cluster)) if count else self.gpu
        planned = pipeline.launches(work, self.offsets, self.counters, cluster, gpu, overlap=False, chunk=self.wave)
        return [each._replace(early=not count) for each in planned]


def _run(plan: launch.Plan, stint: Stint, config: HopperConfig, gpu: GPU, *arguments: object) -> None:
    offsets, counters = stint.routing.offsets, new_counters(stint.routing, config)
    grid = _Grid(view(offsets), views(counters)[0], stint.wave, stint.seats, config, gpu)
    launch.run(plan, offsets.device, grid, viewed(stint.experts), *arguments)


def _plan_forward(
    grid: _Grid, experts: Parameters, x: Rows, pre: View | None, hidden: View, results: View
) -> list[Launch]:
    height = grid.config.rows
    return grid.launches([gemms.up(x, experts, pre, hidden, height), gemms.down(hidden, experts, results, height)])


def forward(tokens: Tensor, pre: Tensor | None, results: Tensor, stint: Stint, config: HopperConfig, gpu: GPU) -> None:
    """Fill the wave's rows of `results [R, H]`, and of `pre [R, 2I]` if it is given."""
    hidden = tokens.new_empty(results.shape[0], stint.experts.down.shape[2])
    _run(_plan_forward, stint, config, gpu, gathered(tokens, stint.routing), *views(pre, hidden, results))


def _plan_backward(
    grid: _Grid, experts: Parameters, upstream: Rows, inner: ActivationGrads, weights: View, pre: View,
    rows: View | None,
) -> list[Launch]:  # fmt: skip
    height = grid.config.rows
    work = [gemms.activation_backward(upstream, pre, weights, upstream.slot_of_row, experts, inner, height)]
    if rows and inner.pre:
        work.append(gemms.input_gradient(inner.pre, experts, rows, height))
    return grid.launches(work)


def backward(
    upstream: Tensor, weights: Tensor, pre: Tensor, out: RowGradients, stint: Stint, config: HopperConfig, gpu: GPU
) -> Tensor:
    """Fill the wave's rows of `out`. Return the routing weights' gradients `[R]`, of which only those rows count."""
    pre = readable_rows(pre)  # A hook on saved tensors may have moved it.
    parts = pre.new_empty(pre.shape[0], -(-stint.experts.down.shape[2] // pipeline.BLOCK_M), dtype=torch.float32)
    inner = ActivationGrads(*views(out.pre, out.hidden, parts))
    _run(_plan_backward, stint, config, gpu, gathered(upstream, stint.routing), inner, *views(weights, pre, out.x))
    return weight_gradients(parts, upstream, stint)


def _plan_matrices(
    grid: _Grid, experts: Parameters, upstream: Rows, x: Rows | None, inner: ActivationGrads, *grads: View | None
) -> list[Launch]:
    work = gemms.weight_gradients(upstream, x, experts, inner, *grads)
    return grid.launches(work[:1]) + grid.launches(work, is_last=True)[1:]


def parameters(
    upstream: Tensor, tokens: Tensor | None, weights: Tensor, inner: RowGradients, grads: Gradients, stint: Stint,
    config: HopperConfig, gpu: GPU,
) -> None:  # fmt: skip
    """Fill the gradients of the matrices and the biases, from all the rows."""
    routing, tokens = stint.routing, None if tokens is None else readable_rows(tokens)
    _run(
        _plan_matrices, stint, config, gpu,
        gathered(upstream, routing), None if tokens is None else gathered(tokens, routing),
        ActivationGrads(*views(inner.pre, inner.hidden, None)), *views(grads.gate_up, grads.up, grads.down),
    )  # fmt: skip
    bias_gradients(in_expert_order(upstream, routing, False), weights, inner.pre, routing, grads)
