"""Back through `down` and the activation in one GEMM, so that forward keeps neither the activation nor its result.

With g = (output gradient) @ down, not yet weighted, and a the activation recomputed from the pre-activation:
the routing weight's gradient is sum(g * a), the pre-activation's is weight * g * a', and `down`'s needs weight * a.
The rearrangement is SonicMoE's (Guo et al., 2025).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.moe.backends.interface import Rows
from sparsemesh.moe.backends.triton.activation import activate, deinterleave
from sparsemesh.moe.backends.triton.expand import Expansion, expand
from sparsemesh.moe.backends.triton.fp8 import input_operands, multiply_fp8_by_columns
from sparsemesh.moe.backends.triton.gemm import (
    Schedule,
    count_turns,
    launch_options,
    multiply,
    new_total,
    row_grid,
    slice_columns,
    take_tile,
)
from sparsemesh.moe.backends.triton.operands import (
    find_rows,
    load_rows,
    matrix_operand,
    row_pointers,
    store_block,
)
from sparsemesh.moe.backends.triton.packing import fills_blocks, pack_rows, store_result
from sparsemesh.moe.backends.triton.quantized import multiply_by_columns, packed_parts
from sparsemesh.moe.configs import Tile
from sparsemesh.moe.problem import weights_upstream
from sparsemesh.moe.weights import Experts, is_transposed


@triton.jit
def _load_pre(first, second, start, end, column, I: tl.constexpr, INTERLEAVED: tl.constexpr, TILE: tl.constexpr):
    """The gate and the up values of one slice of units."""
    UNITS: tl.constexpr = TILE.block_n // TILE.slices
    span = find_rows(first, start, end, TILE.block_m)
    if INTERLEAVED:
        gate, up = deinterleave(load_rows(first, span, 2 * column, 2 * I, 2 * UNITS))
    else:
        gate = load_rows(first, span, column, I, UNITS)
        up = (
            gate if second is None else load_rows(second, find_rows(second, start, end, TILE.block_m), column, I, UNITS)
        )
    return gate, up


@with_fma
@triton.jit
def _activation_backward_kernel(
    table, grad_out, scales, down, lora, weights, slot_of_row, first_pre, second_pre, first_grad, second_grad,
    hidden_out, weight_parts, H: tl.constexpr, I: tl.constexpr, TRANSPOSED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ACT: tl.constexpr, ROUND: tl.constexpr, WEIGHTED: tl.constexpr, PACKED: tl.constexpr, SECOND_AT: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A tile is one block of an expert's rows and a range of the I units.

    Up's gradient starts at column SECOND_AT of `second_grad`. That is 0, unless both halves are in one packed row.
    """
    COLUMN_BLOCKS: tl.constexpr = (I + TILE.block_n - 1) // TILE.block_n
    UNITS: tl.constexpr = TILE.block_n // TILE.slices
    row_blocks = tl.load(table)
    if tl.program_id(0) >= row_blocks * COLUMN_BLOCKS:
        return
    for turn in tl.range(count_turns(row_blocks * COLUMN_BLOCKS, TILE), flatten=TILE.persistent and lora is None):
        expert, start, end, column_block = take_tile(table, turn, row_blocks, COLUMN_BLOCKS)
        left = column_block * TILE.block_n
        total = new_total(TILE.block_m, TILE.block_n)
        span = find_rows(grad_out, start, end, TILE.block_m)
        if scales is not None:
            total = multiply_fp8_by_columns(total.T, grad_out, scales, start, end, 0, H, down, expert, left, TILE).T
        elif PACKED:
            total = multiply_by_columns(total, grad_out, span, down, expert, left, TILE)
        else:
            total = multiply(total, grad_out, span, down, expert, left, (H, I), TRANSPOSED, TILE)
        units = left + tl.arange(0, TILE.block_n)
        total = expand(total, lora, expert, start, end, units, units < I)

        rows = start + tl.arange(0, TILE.block_m)
        slots = tl.load(slot_of_row + rows, mask=rows < end, other=0)
        weight = tl.load(weights + slots, mask=rows < end, other=0.0).to(tl.float32)[:, None]
        weight_grad = tl.zeros_like(rows).to(tl.float32)
        parts = slice_columns(total.to(tl.bfloat16) if ROUND else total, TILE.slices)
        ahead = _load_pre(first_pre, second_pre, start, end, left, I, INTERLEAVED, TILE)
        for part in tl.static_range(len(parts)):
            column = left + part * UNITS
            gate, up = ahead
            if part + 1 < len(parts):
                ahead = _load_pre(first_pre, second_pre, start, end, column + UNITS, I, INTERLEAVED, TILE)
            hidden, by_gate, by_up = activate(gate, up, ACT, gate.dtype == tl.float32, FORWARD=False)
            weight_grad += tl.sum(parts[part] * hidden, axis=1)
            store_block(hidden_out, start, end, column, I, hidden * weight if WEIGHTED else hidden)
            grad = parts[part] * weight
            if INTERLEAVED:
                both = tl.interleave(grad * by_gate, grad * by_up)
                store_result(first_grad, start, end, 2 * column, 2 * I, both, gate.dtype)
            else:
                store_result(first_grad, start, end, column, SECOND_AT + I, grad * by_gate, gate.dtype)
                store_result(second_grad, start, end, SECOND_AT + column, SECOND_AT + I, grad * by_up, gate.dtype)
        if weight_parts is not None:
            tl.store(weight_parts + rows.to(tl.int64) * COLUMN_BLOCKS + column_block, weight_grad, mask=rows < end)


def activation_backward(
    grad_out: Rows, lora: Expansion | None, pre: Tensor, weights: Tensor, slot_of_row: Tensor, experts: Experts[Tensor],
    grad_pre: Tensor | None, hidden: Tensor | None, parts: Tensor | None, schedule: Schedule, tile: Tile, gpu: GPU,
) -> None:  # fmt: skip
    """`Backend`'s step. Float32 `parts [R, ceil(I / block_n)]` gets the terms of the routing weights' gradient."""
    _, model_width, expert_width = experts.sizes
    down, is_packed, block = experts.down, experts.down.scales is not None, (tile.block_k, tile.block_n)
    # An accumulator that takes half the registers is rounded, as PyTorch's would be, or clamped activations spill.
    # Not to float16: before the routing weight shrinks it, a scaled loss's gradient may be out of its range.
    crowded = 2 * tile.block_m * tile.block_n >= 32 * tile.warps * tile.registers
    result, second_at = grad_pre, 0
    if experts.fp8 and grad_pre is not None:
        if fills_blocks(tile.block_n // tile.slices * (1 + experts.interleaved)) and not experts.splits_a_block:
            second_at = expert_width if experts.in_halves else 0
        else:
            result = pre.new_empty(len(pre), experts.pre_width)
    grads = (result, result) if second_at else experts.halves(result)
    # The epilogue uses pointers: Triton waits for each TMA copy outside the main loop, and it makes five a slice.
    _activation_backward_kernel[row_grid(schedule, triton.cdiv(expert_width, tile.block_n), tile, gpu)](
        schedule.table,
        *input_operands(grad_out, model_width, tile, gpu),
        packed_parts(down, expert_width, gpu, experts.fp8)[0] if is_packed else matrix_operand(down.values, block, gpu),
        lora,
        weights,
        slot_of_row,
        *(row_pointers(rows) for rows in (*experts.halves(pre), *grads, hidden)),
        parts,
        H=model_width,
        I=expert_width,
        TRANSPOSED=is_transposed(down.values),
        INTERLEAVED=experts.interleaved,
        ACT=experts.activation,
        ROUND=crowded and pre.dtype == torch.bfloat16,
        WEIGHTED=not weights_upstream(pre.dtype),
        PACKED=is_packed,
        SECOND_AT=second_at,
        TILE=tile,
        **launch_options(tile, state_limit=is_packed),
    )
    if result is not None and grad_pre is not None and result is not grad_pre:
        pack_rows(result, grad_pre, schedule, tile)
