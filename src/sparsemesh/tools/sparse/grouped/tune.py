"""`grouped_sparse_attention` as the tuner sees it: one job for each pass of a model."""

from collections.abc import Sequence
from dataclasses import replace

from sparsemesh.sparse.grouped.problem import LARGEST_BLOCK, WIDEST_HEAD
from sparsemesh.tools.sparse.grouped.cases import GROUPED_MODELS, GroupedBackward, GroupedForward, GroupedSizes
from sparsemesh.tools.sparse.probe import SparseProbe
from sparsemesh.tools.sparse.tune import CACHE_PER_LIST, MOST_HEADS, MOST_K, MOST_QUERIES, SparseJob, buckets
from sparsemesh.tools.tune.sweep import Sweep, parse_sizes

GROUPED_SIZES = "HEADS,KV_HEADS,DIM,LISTS,N,BLOCK"


def _parse(text: str) -> GroupedSizes:
    if text in GROUPED_MODELS:
        return GROUPED_MODELS[text]
    if sizes := parse_sizes(text, 6):
        heads, kv_heads, dim, lists, n, block = sizes
        fits = heads <= MOST_HEADS and dim <= WIDEST_HEAD and block <= LARGEST_BLOCK and n * block <= MOST_K
        if fits and heads % kv_heads == 0 and lists in (1, kv_heads):
            return GroupedSizes(1, 1, 1, heads, kv_heads, dim, n, block, lists, hard=False)
    raise ValueError(
        f"--grouped must be one of {', '.join(GROUPED_MODELS)}, or the positive integers {GROUPED_SIZES}, such as "
        f"64,4,128,4,16,128, where HEADS is a multiple of KV_HEADS up to {MOST_HEADS}, DIM is at most {WIDEST_HEAD}, "
        f"LISTS is 1 or KV_HEADS, BLOCK is at most {LARGEST_BLOCK}, and N x BLOCK at most {MOST_K}; got {text!r}"
    )


def grouped_jobs(texts: Sequence[str], sweep: Sweep) -> list[SparseJob]:
    """For models by name or by sizes."""
    counts, jobs = buckets(sweep.tokens, MOST_QUERIES), {}
    for sizes in map(_parse, texts):
        tokens = max(CACHE_PER_LIST * sizes.n * sizes.block, *counts)
        title = f"{sizes.n} blocks of {sizes.block}, {sizes.heads}/{sizes.kv_heads} heads of {sizes.dim}"
        for kind in (GroupedBackward if each else GroupedForward for each in sweep.backward):
            one = kind(**vars(replace(sizes, tokens=tokens, dtype=sweep.dtype)))
            hard = (replace(one, queries=each, hard=True) for each in ((3,) if sweep.interpreted else (5, 301)))
            problems = tuple(replace(one, queries=count) for count in counts)
            jobs[kind, title] = SparseJob(title, counts, problems, SparseProbe(tuple(hard)))
    return list(jobs.values())
