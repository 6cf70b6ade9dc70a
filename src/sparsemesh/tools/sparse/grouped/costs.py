"""`grouped_sparse_attention`, costed by the roofline of each of its kernels."""

from sparsemesh.sim.compute.roofline import Call, Charge, Charges, Context, kernel_seconds, size_of
from sparsemesh.sparse.configs import SCRATCH_BYTES
from sparsemesh.sparse.grouped.configs import inverse_bytes
from sparsemesh.sparse.grouped.menu import GROUPED_BACKWARD, GROUPED_FORWARD
from sparsemesh.sparse.grouped.operators import SORTING_BYTES

_TILE = 128
_SORTING_PASSES = 10


def _sorting(call: Call, context: Context) -> Charge:
    device, count = context.device, call.named["indices"].numel()
    moved = _SORTING_PASSES * 4 * count
    return Charge(kernel_seconds(device, moved), moved, min(SORTING_BYTES * count, SCRATCH_BYTES))


def _attention(call: Call, context: Context) -> Charge:
    """Every index is taken to be valid, its rows to come from memory, and the queries to be the last of the tokens."""
    device, given = context.device, call.named
    q, k, lists, block = (given[name] for name in ("q", "k", "lists", "block"))
    (batch, queries, heads, dim), (tokens, kv_heads), size = q.shape, k.shape[1:3], q.element_size()
    context.note("grouped_sparse_attention is costed by its roofline, which has not been held to a GPU")
    rate, seen = device.attention if size <= 2 else device.matmul_32bit, min(lists.shape[3] * block, tokens)
    moved = 2 * batch * queries * seen * kv_heads * dim * size + size_of(q) + size_of(lists)
    moved += sum(map(size_of, call.outputs))
    gemm = 2 * batch * queries * heads * dim
    seconds = kernel_seconds(device, moved, (2 if call.name == GROUPED_FORWARD.name else 4) * gemm * seen / rate)
    if not given.get("needs_kv"):
        return Charge(seconds, moved)
    # A query pays for the whole of each tile of keys that it touches.
    touched = min(lists.shape[3] * max(block, _TILE), max(tokens - queries // 2, seen))
    inverse = min(batch * queries * inverse_bytes(lists.shape[2], tokens, _TILE), SCRATCH_BYTES)
    held = 8 * k.numel() + 8 * batch * queries * heads + inverse
    return Charge(seconds + 3 * device.launch + 4 * gemm * touched / rate, moved + held, held)


GROUPED_CHARGES: Charges = {
    "grouped_lists": _sorting,
    GROUPED_FORWARD.name: _attention,
    GROUPED_BACKWARD.name: _attention,
}
