"""Forward and backward on the Hopper kernels. The sort and the biases' sums are Triton's.

Each pass allocates its buffers, and a cached plan turns their views into launches.
"""

from functools import lru_cache

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch, pipeline
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.hopper.launch import View, view, views
from sparsemesh.moe.backends.hopper import gemms
from sparsemesh.moe.backends.hopper.gemms import ActivationGrads, Parameters, Rows
from sparsemesh.moe.backends.triton.operands import Gathered, is_aligned
from sparsemesh.moe.backends.triton.reductions import bias_gradients, bias_terms, weight_gradient
from sparsemesh.moe.backends.triton.routing import sort_slots
from sparsemesh.moe.configs import HopperConfig
from sparsemesh.moe.problem import Experts, Gradients, Routing

_MOST_PRODUCTS = 5
_REACH = 2**36
"""The bytes of one buffer: the kernels count 16 at a time, in 32 bits. A matrix's gradient may be float32."""


def viewed(experts: Experts) -> Parameters:
    """What a plan knows of the experts."""
    up, gate_up_bias, down_bias = views(experts.up, experts.gate_up_bias, experts.down_bias)
    gate_up, down = view(experts.gate_up), view(experts.down)
    return Parameters(gate_up, up, down, gate_up_bias, down_bias, experts.activation, experts.interleaved)


def can_take(experts: Experts, rows: int, backward: bool) -> bool:
    """Whether TMA can read the matrices, and the kernels have their dtype and layout, and reach so many rows.

    Backward rounds a gradient before the routing weight shrinks it, which a scaled loss can push past float16's range.
    """
    dtype, row_bytes = experts.down.dtype, 2 * max(experts.down.shape[1], experts.pre_width)
    if dtype != torch.bfloat16 and (backward or dtype != torch.float16):
        return False
    if rows * row_bytes > _REACH or (backward and 4 * experts.gate_up.numel() > _REACH):
        return False
    return _can_read(*views(experts.gate_up, experts.up, experts.down))


@lru_cache(maxsize=1024)
def _can_read(gate_up: View, up: View | None, down: View) -> bool:
    def readable(matrices: View) -> bool:
        address, _, _, strides, _ = gemms.matrix_map(matrices)
        return 1 in matrices.strides[1:] and address % 16 == 0 and all(0 < n < 2**39 and n % 8 == 0 for n in strides)

    pair_agrees = up is None or (readable(up) and gemms.is_transposed(up) == gemms.is_transposed(gate_up))
    return down.shape[1] % 8 == down.shape[2] % 8 == 0 and readable(gate_up) and readable(down) and pair_agrees


def readable_rows(rows: Tensor) -> Tensor:
    """The kernels read rows 16 bytes at a time."""
    strides_fit = rows.is_contiguous() or (is_aligned(rows) and 2 * len(rows) * rows.stride(0) <= _REACH)
    return rows if strides_fit and rows.data_ptr() % 16 == 0 else rows.clone(memory_format=torch.contiguous_format)


def gathered(tokens: Tensor, routing: Routing) -> Rows:
    """Tokens, seen in expert order."""
    return Rows(view(tokens), routing.slot_of_row.data_ptr(), routing.row_of_slot.shape[1])


def new_counters(routing: Routing, config: HopperConfig) -> Tensor | None:
    """Without clusters an expert has few rows, so all tiles take about as long as their share of the matrix to load."""
    return routing.offsets.new_zeros(_MOST_PRODUCTS) if config.cluster > 1 else None


def _plan_forward(
    x: Rows, weights: View, experts: Parameters, offsets: View, row_of_slot: View, counters: View | None,
    pre: View | None, hidden: View, results: View, out: View, config: HopperConfig, gpu: GPU,
) -> list[Launch]:  # fmt: skip
    both = [gemms.up(x, experts, pre, hidden, config.rows), gemms.down(hidden, experts, results, config.rows)]
    return [
        *pipeline.launches(both, offsets, counters, config.cluster, gpu, overlap=False),
        gemms.combine(results, row_of_slot, out, weights, weighted=True),
    ]


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, pre: Tensor | None, config: HopperConfig, gpu: GPU
) -> tuple[Tensor, Routing]:
    """Compute the layer on `x [T, H]`, and fill `pre [T*K, 2I]` if it is given."""
    rows, weights = indices.numel(), weights.contiguous()
    num_experts, model_width, expert_width = experts.down.shape
    routing = sort_slots(indices.contiguous(), num_experts)
    x, counters = readable_rows(x), new_counters(routing, config)
    hidden, results, out = x.new_empty(rows, expert_width), x.new_empty(rows, model_width), x.new_empty(x.shape)
    buffers = views(routing.offsets, routing.row_of_slot, counters, pre, hidden, results, out)
    launch.run(_plan_forward, x.device, gathered(x, routing), view(weights), viewed(experts), *buffers, config, gpu)
    return out, routing


def _plan_backward(
    upstream: Rows, x: Rows | None, experts: Parameters, inner: ActivationGrads, weights: View, pre: View,
    offsets: View, slot_of_row: View, row_of_slot: View, counters: View | None, grad_rows: View | None,
    grad_x: View | None, grad_weights: View | None, grad_gate_up: View | None, grad_up: View | None,
    grad_down: View | None, config: HopperConfig, gpu: GPU,
) -> list[Launch]:  # fmt: skip
    """The matrices' gradients go before x's, whose short, even tiles then fill the gaps that a busy expert's leave."""
    work = [gemms.activation_backward(upstream, pre, weights, slot_of_row.address, experts, inner, config.rows)]
    work += gemms.weight_gradients(upstream, x, experts, inner, grad_gate_up, grad_up, grad_down)
    last = []
    if grad_x and grad_rows and inner.pre:
        work.append(gemms.input_gradient(inner.pre, experts, grad_rows, config.rows))
        parts = grad_weights and inner.routing_partials
        last.append(gemms.combine(grad_rows, row_of_slot, grad_x, grad_weights or weights, parts, weighted=False))
    return [*pipeline.launches(work, offsets, counters, config.cluster, gpu, overlap=True), *last]


def backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, experts: Experts, pre: Tensor, routing: Routing,
    grads: Gradients, config: HopperConfig, gpu: GPU,
) -> None:  # fmt: skip
    """Fill `grads`. `x` is needed only for the first matrix. The products overlap, so no temporary goes early."""
    rows, weights = pre.shape[0], weights.contiguous()
    _, model_width, expert_width = experts.down.shape
    grad_out, x = readable_rows(grad_out), None if x is None else readable_rows(x)
    counters = new_counters(routing, config)
    pre = readable_rows(pre)  # A hook on saved tensors may have moved it.
    grad_pre = torch.empty_like(pre) if grads.need_pre else None
    weighted_hidden = None if grads.down is None else pre.new_empty(rows, expert_width)
    column_tiles = -(-expert_width // pipeline.BLOCK_M)
    parts = None if grads.weights is None else pre.new_empty(rows, column_tiles, dtype=torch.float32)
    grad_rows = None if grads.x is None else pre.new_empty(rows, model_width)

    combine_sums_parts = grads.x is not None and experts.down_bias is None
    results = (grads.x, grads.weights if combine_sums_parts else None, grads.gate_up, grads.up, grads.down)
    launch.run(
        _plan_backward, pre.device, gathered(grad_out, routing), None if x is None else gathered(x, routing),
        viewed(experts), ActivationGrads(*views(grad_pre, weighted_hidden, parts)),
        *views(weights, pre, *routing, counters, grad_rows, *results), config, gpu,
    )  # fmt: skip

    upstream = Gathered(grad_out, routing.slot_of_row, routing.row_of_slot.shape[1])
    if grads.weights is not None and parts is not None and not combine_sums_parts:
        from_bias = None if experts.down_bias is None else bias_terms(upstream, experts.down_bias, routing)
        weight_gradient(parts, from_bias, routing, grads.weights)
    bias_gradients(upstream, weights, grad_pre, routing, grads)
