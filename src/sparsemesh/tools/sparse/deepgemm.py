"""DeepGEMM's FP8 indexer, as a peer."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from sparsemesh.sparse.problem import Scales, Scoring
from sparsemesh.tools.bench.imports import skip_init

DEEPGEMM = "DeepGEMM"


def _library(device: torch.device) -> ModuleType | None:
    """Its own package, or else the copy in vLLM."""
    if device.type != "cuda":
        return None
    if find_spec("deep_gemm"):
        return import_module("deep_gemm")
    if not find_spec("vllm"):
        return None
    skip_init("vllm", "third_party")
    return import_module("vllm.third_party.deep_gemm")


def deepgemm_scores(call: Scoring, scales: Scales) -> Callable[[], Tensor] | None:
    """For one sequence without pages or a tensor of positions. None if it is not installed, or not on a GPU.

    Like ours, it writes -inf for the keys that a query does not see. It wants the queries' scales in the weights, and
    that product is not timed.
    """
    if not (library := _library(call.q.device)):
        return None
    q, keys, weights = call.q[0], (call.keys.pages[0], scales.keys[0]), call.scale * call.weights[0] * scales.q[0]
    tokens = call.first_pos + 1 + torch.arange(len(q), dtype=torch.int32, device=q.device)
    ends = (tokens // call.pool).clamp(0, call.keys.length)
    starts, masks = torch.zeros_like(ends), True
    return lambda: library.fp8_mqa_logits(q, keys, weights, starts, ends, masks)[None]
