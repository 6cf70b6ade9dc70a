"""The output and the gradient of q. A program takes one query's heads of one KV head, and gathers the listed rows.

A row of 2 bytes a column feeds only 16 heads, so both kernels are bound by the gather and have arithmetic to spare.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.backends.triton.forward import LN_2
from sparsemesh.sparse.backends.triton.merging import in_splits
from sparsemesh.sparse.backends.triton.rows import dot, load_columns, padded
from sparsemesh.sparse.configs import MOST_SPLITS, count_splits
from sparsemesh.sparse.grouped.backends.triton.lists import bounds_of, listed_tokens, place_of_program, used_length
from sparsemesh.sparse.grouped.configs import HEADS, GatherConfig
from sparsemesh.sparse.grouped.problem import Grouped, GroupedGradients


@with_fma
@triton.jit(do_not_specialize=["queries", "tokens", "n", "rows"])
def grouped_attend_kernel(
    q, q_strides, k, k_strides, v, v_strides, lists, bounds, queries, tokens, n, scale, out, lse, rows,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LISTS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Attend to one split of a list. `out` is `[splits, rows, heads, DIM]`."""
    sequence, query, kv_head, in_group = place_of_program(queries, KV_HEADS, GROUP, HEADS)
    row, heads, wanted = sequence * queries + query, kv_head * GROUP + in_group, in_group < GROUP
    q = load_columns(q + sequence * q_strides[0] + query * q_strides[1] + heads * q_strides[2], wanted, 0, DIM, COLUMNS)
    k += sequence * k_strides[0] + kv_head * k_strides[2]
    v += sequence * v_strides[0] + kv_head * v_strides[2]
    lists += (row * LISTS + kv_head % LISTS) * n
    used = used_length(lists, n)
    origin, start, end = bounds_of(bounds, row, tokens)

    top = tl.full((HEADS,), -float("inf"), tl.float32)
    # The columns are summed after the loop, which spares each step an exchange among the warps.
    sums, acc = tl.zeros((HEADS, KEYS), tl.float32), tl.zeros((HEADS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * KEYS, used * BLOCK, tl.num_programs(1) * KEYS):
        places, seen = listed_tokens(lists, used, first + tl.arange(0, KEYS), origin, start, end, BLOCK)
        logits = dot(q, load_columns(k + places * k_strides[1], seen, 0, DIM, COLUMNS).T)
        values = load_columns(v + places * v_strides[1], seen, 0, DIM, COLUMNS)
        logits = tl.where(seen, logits * (scale / LN_2), -float("inf"))
        old_top, top = top, tl.maximum(top, tl.max(logits, 1))
        shift = tl.where(top == -float("inf"), 0.0, top)
        probs, decay = tl.exp2(logits - shift[:, None]), tl.exp2(old_top - shift)[:, None]
        sums, acc = sums * decay + probs, dot(probs.to(values.dtype), values, acc * decay)

    total, columns = tl.sum(sums, 1), tl.arange(0, COLUMNS)
    total = tl.where(total == 0, 1.0, total)
    own = (tl.program_id(1).to(tl.int64) * rows + row) * (KV_HEADS * GROUP) + heads
    tl.store(out + own[:, None] * DIM + columns, acc / total[:, None], wanted[:, None] & (columns < DIM))
    tl.store(lse + own, (top + tl.log2(total)) * LN_2, wanted)


@with_fma
@triton.jit(do_not_specialize=["queries", "tokens", "n"])
def grouped_query_gradient_kernel(
    q, q_strides, k, k_strides, v, v_strides, lists, bounds, queries, tokens, n, scale,
    out, lse, grad_out, grad_lse, grad_q, shifts, deltas, factors,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LISTS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Write `grad_q`, and for each head the log-sum-exp in base 2 and the mean of the probabilities' gradients.

    That mean is `dout · out` only up to the rounding of `out`, which keys with a common part would magnify. So the loop
    also sums what is left of it, and the mean key, whose product is taken off at the end.
    In float32 the rounding of a large log-sum-exp would show too, so what is left of that goes to `factors`.
    """
    sequence, query, kv_head, in_group = place_of_program(queries, KV_HEADS, GROUP, HEADS)
    row, heads, wanted = sequence * queries + query, kv_head * GROUP + in_group, in_group < GROUP
    own = row * (KV_HEADS * GROUP) + heads
    grad_out = load_columns(grad_out + own * DIM, wanted, 0, DIM, COLUMNS)
    delta = tl.sum(grad_out.to(tl.float32) * load_columns(out + own * DIM, wanted, 0, DIM, COLUMNS).to(tl.float32), 1)
    shift = tl.load(lse + own, wanted, other=0.0) / LN_2
    grad_lse = tl.load(grad_lse + own, wanted & (shift != -float("inf")), other=0.0)
    shift, delta = tl.where(shift == -float("inf"), 0.0, shift), delta - grad_lse
    q = load_columns(q + sequence * q_strides[0] + query * q_strides[1] + heads * q_strides[2], wanted, 0, DIM, COLUMNS)
    lists += (row * LISTS + kv_head % LISTS) * n
    used = used_length(lists, n)
    origin, start, end = bounds_of(bounds, row, tokens)
    k += sequence * k_strides[0] + kv_head * k_strides[2]
    v += sequence * v_strides[0] + kv_head * v_strides[2]

    acc, mean_key = tl.zeros((HEADS, COLUMNS), tl.float32), tl.zeros((HEADS, COLUMNS), tl.float32)
    sums, excesses = tl.zeros((HEADS, KEYS), tl.float32), tl.zeros((HEADS, KEYS), tl.float32)
    for first in range(0, used * BLOCK, KEYS):
        places, seen = listed_tokens(lists, used, first + tl.arange(0, KEYS), origin, start, end, BLOCK)
        keys = load_columns(k + places * k_strides[1], seen, 0, DIM, COLUMNS)
        grad_probs = dot(grad_out, load_columns(v + places * v_strides[1], seen, 0, DIM, COLUMNS).T)
        probs = tl.where(seen, tl.exp2(tl.minimum(dot(q, keys.T) * (scale / LN_2) - shift[:, None], 1.0)), 0.0)
        grad_logits = probs * (grad_probs - delta[:, None])
        sums, excesses = sums + probs, excesses + grad_logits
        acc, mean_key = dot(grad_logits.to(keys.dtype), keys, acc), dot(probs.to(keys.dtype), keys, mean_key)

    total, columns = tl.sum(sums, 1), tl.arange(0, COLUMNS)
    total = tl.where(total == 0, 1.0, total)
    excess = tl.sum(excesses, 1) / total - grad_lse
    acc = (acc - excess[:, None] * mean_key) * (scale / total)[:, None]
    tl.store(grad_q + own[:, None] * DIM + columns, acc, wanted[:, None] & (columns < DIM))
    if factors is None:
        shift += tl.log2(total)
    else:
        tl.store(factors + own, 1 / total, wanted)
    tl.store(shifts + own, shift, wanted)
    tl.store(deltas + own, delta + excess, wanted)


def sizes_of(call: Grouped) -> dict[str, int]:
    """The constants that the kernels with GEMMs share."""
    (heads, dim), kv_heads = call.q.shape[2:], call.k.shape[2]
    group, lists = heads // kv_heads, call.lists.shape[2]
    return {"KV_HEADS": kv_heads, "GROUP": group, "LISTS": lists, "DIM": dim, "COLUMNS": padded(dim)}


def strided(call: Grouped) -> list[object]:
    """The arguments `q, q_strides, k, k_strides, v, v_strides`."""
    return [each for tensor in (call.q, call.k, call.v) for each in (tensor, tensor.stride()[:3])]


def _launch_of(call: Grouped) -> tuple[int, list[object], dict[str, int]]:
    """The programs, the first arguments and the constants of either kernel."""
    (batch, queries, _, _), sizes = call.q.shape, sizes_of(call)
    programs = batch * queries * sizes["KV_HEADS"] * triton.cdiv(sizes["GROUP"], HEADS)
    arguments = [*strided(call), call.lists, call.bounds, queries, call.k.shape[1], call.lists.shape[3], call.scale]
    return programs, arguments, sizes | {"BLOCK": call.block, "HEADS": HEADS}


def _registers(call: Grouped) -> int:
    """A program waits for each step's rows, so it takes three on an SM to keep the loads going."""
    return 168 if call.q.element_size() == 2 else 255


def attend(call: Grouped, out: Tensor, lse: Tensor, config: GatherConfig, gpu: GPU) -> None:
    """Fill `out` and `lse`."""
    programs, arguments, sizes = _launch_of(call)
    steps = triton.cdiv(call.lists.shape[3] * call.block, config.keys)
    splits = count_splits(programs, steps, config.resident * gpu.sms, MOST_SPLITS)
    with in_splits(out, lse, splits) as results:
        grouped_attend_kernel[programs, splits](
            *arguments, *results, out.shape[0] * out.shape[1],
            KEYS=config.keys, num_warps=config.warps, num_stages=config.stages, maxnreg=_registers(call), **sizes,
        )  # fmt: skip


def query_gradient(call: Grouped, gradients: GroupedGradients, keys: int) -> list[Tensor | None]:
    """Fill `grad_q`, and return the shifts, deltas and factors that the other gradients need."""
    (programs, arguments, sizes), lse = _launch_of(call), gradients.lse
    by_head = [lse.new_empty(lse.shape) if is_kept else None for is_kept in (True, True, call.q.element_size() == 4)]
    warps, stages = (4, 3) if keys > 16 else (8, 1)
    grouped_query_gradient_kernel[(programs,)](
        *arguments, *gradients[:5], *by_head,
        KEYS=keys, num_warps=warps, num_stages=stages, maxnreg=_registers(call), **sizes,
    )  # fmt: skip
    return by_head
