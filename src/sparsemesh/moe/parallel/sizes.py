"""How many chunks a rank computes, and how large their buffers are."""

ROWS_FOR_A_CHUNK_MORE = (512, 1024, 4096)
"""Of an average expert. The simulator puts the gains there; no real link has confirmed them."""


def count_chunks(usual_rows: int, experts: int, ranks: int, forced: int | None) -> int:
    """Each chunk reads all the matrices, so there are several only where an expert has rows enough to hide that."""
    if ranks == 1:
        return 1
    return forced or 1 + sum(usual_rows >= experts * rows for rows in ROWS_FOR_A_CHUNK_MORE)


def padded(size: int, bits: int = 6) -> int:
    """Rounded up to so many significant bits. Sizes that follow the routing then recur, and calls can be replayed."""
    step = 1 << max(size.bit_length() - bits, 0)
    return -(-size // step) * step
