"""The selector beside its peers."""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import gpu_of
from sparsemesh.selection import api, reference
from sparsemesh.selection.configs import SelectShape
from sparsemesh.selection.menu import SELECT, portable_rule
from sparsemesh.selection.problem import Request
from sparsemesh.tools.bench.report import OURS, Record, failure
from sparsemesh.tools.bench.timing import in_graph, measure, run_each
from sparsemesh.tools.selection.planes import HARD_PLANES
from sparsemesh.tools.selection.timing import copies_of, select_with

Selector = Callable[[Tensor, int], Tensor]
"""From scores `[rows, n]` and k, to indices `[rows, k]` in any order."""

TORCH, CUB = "torch.topk", "CUB"
PORTABLE = "portable"
"""Ours too, held to the kernels that every GPU runs."""
OWN = (OURS, PORTABLE)
_CUB_WORKSPACE_BYTES = 64 * 2**20


class Workload(NamedTuple):
    """A call of `select_topk`, or with a pool of `select_pools`, which has no peer."""

    shape: SelectShape
    plane: str = "levels"
    pool: int | None = None


def _top(rows: int, count: int, k: int, plane: str = "levels") -> tuple[str, Workload]:
    return f"{rows}x{count}{'' if plane == 'levels' else '-' + plane}", Workload(SelectShape(rows, count, k), plane)


TOP_K = dict(
    [
        *(_top(1, count, 512) for count in (4096, 8192, 32768, 65536, 262144)),
        _top(1, 262144, 512, "tied"),
        _top(4, 262144, 512),
        _top(1, 131072, 2048),
        _top(64, 131072, 2048),
        _top(4096, 32768, 2048),
    ]
)
WORKLOADS = TOP_K | {
    f"pools-{name}": Workload(SelectShape(1, 262144, 512), name, pool=4) for name in ("levels", *HARD_PLANES)
}


def load_cub(library: Path) -> Selector:
    """A user's build of CUB's batched top-k, with the entry point that docs/reference/bench.md gives."""
    try:
        entry = ctypes.CDLL(str(library.resolve())).cub_topk
    except (OSError, AttributeError) as error:
        raise ValueError(f"--cub must be a shared library that exports cub_topk ({error})") from error
    entry.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_longlong] * 3, *[ctypes.c_void_p] * 3]

    def select(scores: Tensor, k: int) -> Tensor:
        rows, count = scores.shape
        indices = scores.new_empty(rows, k, dtype=torch.int32)
        workspace, size = scores.new_empty(_CUB_WORKSPACE_BYTES, dtype=torch.uint8), _CUB_WORKSPACE_BYTES
        stream = torch.cuda.current_stream().cuda_stream if scores.is_cuda else None
        scratch = workspace.data_ptr(), ctypes.byref(ctypes.c_size_t(size))
        if error := entry(scores.data_ptr(), indices.data_ptr(), rows, k, count, *scratch, stream):
            raise RuntimeError(f"cub_topk returned CUDA error {error}")
        return indices

    return select


def _forced(name: str) -> Selector:
    config = SELECT.configs[name]
    return lambda scores, k: select_with(Request(scores[None], k), config)[0]


def _status(name: str, scores: Tensor, found: Tensor, expected: Tensor) -> str:
    """The peers do not order their indices, and torch's may take any of several equal scores."""
    if name in (CUB, TORCH):
        found = found.sort().values
    if name == TORCH:
        found, expected = (scores.gather(1, indices.long()).sort().values for indices in (found, expected))
    return "ok" if torch.equal(found, expected) else "wrong"


def run_workload(workload: Workload, device: torch.device, cub: Selector | None) -> Record:
    """Check each implementation against the reference, and time those that are right."""
    (_, count, k), copies = workload.shape, copies_of(workload.plane, workload.shape, device)
    selectors: dict[str, Selector | None]
    portable = None
    if workload.pool:
        options: dict[str, Any] = {"pool": workload.pool, "first_pos": torch.tensor(count * workload.pool).to(device)}
        expected = reference.select_pools(copies[0], k, **options)
        selectors = {OURS: partial(api.select_pools, **options)}
    else:
        expected = reference.select_topk(copies[0], k)
        if path_on(device).kernels:
            portable = portable_rule(workload.shape, gpu_of(device).sms)
        selectors = {
            OURS: api.select_topk,
            PORTABLE: _forced(portable) if portable else None,
            CUB: cub,
            TORCH: lambda scores, k: scores.topk(k, sorted=False).indices,
        }

    records: dict[str, Record] = {}
    variants = {}
    for name, select in selectors.items():
        try:
            status = _status(name, copies[0], select(copies[0], k), expected) if select else "absent"
        except RuntimeError as error:
            if name in OWN:
                raise
            records[name] = failure(error)
            continue
        records[name] = {"status": status}
        if select and status == "ok":
            variants[name] = in_graph(partial(run_each, [partial(select, scores) for scores in copies], k), device)
    for name, timing in measure(variants, device).items():
        records[name]["time"] = timing | {"ms": timing["ms"] / len(copies), "calls": timing["calls"] * len(copies)}
    config = SELECT.choose(workload.shape, gpu_of(device)).name if device.type == "cuda" else None
    shape = workload.shape._asdict() | {"plane": workload.plane, "pool": workload.pool}
    return {"shape": shape, "config": config, "portable_config": portable, "implementations": records}
