"""`grouped_sparse_attention` as the tuner sees it: one job for each pass of a model."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from sparsemesh.selection.configs import bucket_of
from sparsemesh.sparse.grouped.problem import LARGEST_BLOCK, WIDEST_HEAD
from sparsemesh.tools.sparse.grouped.cases import GROUPED_MODELS, GroupedBackward, GroupedForward, GroupedSizes
from sparsemesh.tools.sparse.probe import SparseProbe
from sparsemesh.tools.sparse.tune import MOST_QUERIES, SparseJob
from sparsemesh.tools.tune.sweep import Sweep, parse_sizes

GROUPED_SIZES = "HEADS,KV_HEADS,DIM,LISTS,N,BLOCK"
_CACHE_PER_LIST, _MOST_K, _MOST_HEADS = 16, 2**16, 1024


def _parse(text: str) -> GroupedSizes:
    if text in GROUPED_MODELS:
        return GROUPED_MODELS[text]
    if sizes := parse_sizes(text, 6):
        heads, kv_heads, dim, lists, n, block = sizes
        fits = heads <= _MOST_HEADS and dim <= WIDEST_HEAD and block <= LARGEST_BLOCK and n * block <= _MOST_K
        if fits and heads % kv_heads == 0 and lists in (1, kv_heads):
            return GroupedSizes(1, 1, 1, heads, kv_heads, dim, n, block, lists, hard=False)
    raise ValueError(
        f"--grouped must be one of {', '.join(GROUPED_MODELS)}, or the positive integers {GROUPED_SIZES}, such as "
        f"64,4,128,4,16,128, where HEADS is a multiple of KV_HEADS up to {_MOST_HEADS}, DIM is at most {WIDEST_HEAD}, "
        f"LISTS is 1 or KV_HEADS, BLOCK is at most {LARGEST_BLOCK}, and N x BLOCK at most {_MOST_K}; got {text!r}"
    )


def grouped_jobs(texts: Sequence[str], sweep: Sweep) -> list[SparseJob]:
    """For models by name or by sizes."""
    counts, jobs = tuple(sorted({min(bucket_of(count), MOST_QUERIES) for count in sweep.tokens})), {}
    dtype = torch.float16 if sweep.interpreted else torch.bfloat16
    for sizes in map(_parse, texts):
        tokens = max(_CACHE_PER_LIST * sizes.n * sizes.block, *counts)
        title = f"{sizes.n} blocks of {sizes.block}, {sizes.heads}/{sizes.kv_heads} heads of {sizes.dim}"
        for kind in (GroupedBackward if each else GroupedForward for each in sweep.backward):
            one = kind(**vars(replace(sizes, tokens=tokens, dtype=dtype)))
            hard = (replace(one, queries=each, hard=True) for each in ((3,) if sweep.interpreted else (5, 301)))
            problems = tuple(replace(one, queries=count) for count in counts)
            jobs[kind, title] = SparseJob(title, counts, problems, SparseProbe(tuple(hard)))
    return list(jobs.values())
