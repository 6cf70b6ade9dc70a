"""Finding rows of a KV cache, with pages or without, and loading and multiplying tiles of them."""

import triton
import triton.language as tl

from sparsemesh.sparse.problem import KVCache


def describe(cache: KVCache) -> tuple[object, ...]:
    """The arguments `cache, table, strides, table_strides, pages, length` of a kernel."""
    pages, table = cache
    table_strides = (0, 0) if table is None else table.stride()
    return pages, table, pages.stride()[:2], table_strides, len(pages), cache.length


def page_size(cache: KVCache) -> int | None:
    """The constant `PAGE`."""
    return None if cache.table is None else cache.pages.shape[1]


def padded(size: int) -> int:
    """The smallest tile that holds `size`, and that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def locate(places, sequence, table, table_strides, pages, length, PAGE: tl.constexpr):
    """The page and the row in it of a sequence's `places`, in int64, and which of them exist."""
    found = (places >= 0) & (places < length)
    places = places.to(tl.int32)
    if PAGE is None:
        return sequence, places.to(tl.int64), found
    else:
        entries = table + sequence * table_strides[0] + (places // PAGE).to(tl.int64) * table_strides[1]
        page = tl.load(entries, mask=found, other=-1).to(tl.int64)
        return page, (places % PAGE).to(tl.int64), (page >= 0) & (page < pages)


@triton.jit
def load_columns(rows, wanted, first, END: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile from the pointers `rows`, with zeros in rows that are not `wanted` and in columns from `END` on."""
    columns = first + tl.arange(0, COLUMNS)
    return tl.load(rows[:, None] + columns, mask=wanted[:, None] & (columns < END), other=0.0)


@triton.jit
def dot(left, right, acc=None):
    """In float32 this keeps all bits, as torch's matmul does by default."""
    return tl.dot(left, right, acc, input_precision="ieee")
