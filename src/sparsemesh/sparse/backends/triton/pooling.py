"""`pool_keys`."""

import triton
import triton.language as tl
from torch import Tensor

from sparsemesh.core.fma import with_fma
from sparsemesh.sparse.backends.triton.rows import load_columns, padded
from sparsemesh.sparse.configs import PoolConfig


@with_fma
@triton.jit(do_not_specialize=["count", "total"])
def pool_kernel(
    keys, key_strides, gate, gate_strides, bias, bias_stride, out, count, total,
    POOL: tl.constexpr, DIM: tl.constexpr, POOLS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Average some columns of POOLS pools, with a running softmax over their members. A sequence has `count` pools."""
    pools = tl.program_id(0).to(tl.int64) * POOLS + tl.arange(0, POOLS)
    sequence, token, wanted = pools // count, pools % count * POOL, pools < total
    keys += sequence * key_strides[0] + token * key_strides[1]
    gate += sequence * gate_strides[0] + token * gate_strides[1]
    first = tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    row_max = tl.full((POOLS, COLUMNS), -float("inf"), tl.float32)
    row_sum, pooled = tl.zeros_like(row_max), tl.zeros_like(row_max)
    for _ in tl.static_range(POOL):  # Unrolled, so that all the loads are in flight at once.
        logit = load_columns(gate, wanted, first, DIM, COLUMNS).to(tl.float32)
        logit += tl.load(bias + columns, mask=columns < DIM, other=0.0).to(tl.float32)
        before, row_max = row_max, tl.maximum(row_max, logit)
        shift = tl.where(row_max == -float("inf"), 0.0, row_max)
        rescale, weight = tl.exp(before - shift), tl.exp(logit - shift)
        row_sum = row_sum * rescale + weight
        pooled = pooled * rescale + weight * load_columns(keys, wanted, first, DIM, COLUMNS).to(tl.float32)
        keys, gate, bias = keys + key_strides[1], gate + gate_strides[1], bias + bias_stride
    tl.store(out + pools[:, None] * DIM + columns, pooled / row_sum, mask=wanted[:, None] & (columns < DIM))


def pool_keys(keys: Tensor, gate: Tensor, bias: Tensor, out: Tensor, config: PoolConfig) -> None:
    """Fill `out`."""
    (batch, count, dim), columns = out.shape, min(padded(out.shape[2]), 128)
    pool_kernel[triton.cdiv(batch * count, config.pools), triton.cdiv(dim, columns)](
        keys, keys.stride()[:2], gate, gate.stride()[:2], bias, bias.stride(0), out, count, batch * count,
        POOL=len(bias), DIM=dim, POOLS=config.pools, COLUMNS=columns, num_warps=config.warps,
    )  # fmt: skip
