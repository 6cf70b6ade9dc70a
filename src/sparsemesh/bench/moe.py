"""One MoE workload: check every implementation against float64, then time them side by side."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.bench.peers import PEERS, Layer, bmm_limit
from sparsemesh.bench.timing import Work, captured, measure
from sparsemesh.bench.workloads import Inputs, Workload, make_inputs
from sparsemesh.checks.accuracy import error_norms, kept_bytes
from sparsemesh.machine import version_of
from sparsemesh.moe import reference
from sparsemesh.moe.api import fused_moe

OURS = "sparsemesh"
LIMIT = "bmm"
_RESULTS = ("out", "x", "weights", "gate_up", "down")
# The most error that is still right, as a multiple of plain PyTorch's. A peer only has to compute the same function.
_OUR_BOUND, _PEER_BOUND = 2, 10


def _leaves(inputs: Inputs, learning: bool) -> Inputs:
    """Fresh leaves for every call: autograd ties a leaf to the stream it first saw, which would break a capture."""
    return Inputs(*(tensor.detach().requires_grad_(learning and tensor.is_floating_point()) for tensor in inputs))


def step(layer: Layer, inputs: Inputs, upstream: Tensor | None, learning: bool) -> list[Tensor]:
    """The output, and with an upstream gradient the four gradients."""
    leaves = _leaves(inputs, learning)
    with torch.set_grad_enabled(learning):
        out = layer(*leaves)
    grads = () if upstream is None else torch.autograd.grad(out, [t for t in leaves if t.requires_grad], upstream)
    return [out.detach(), *grads]


def _error_meter(inputs: Inputs, upstream: Tensor | None) -> Callable[[Layer], dict[str, list[float]]]:
    """Measures a layer's errors as multiples of plain PyTorch's: for each result, whole and in the worst row."""
    learning = upstream is not None
    wide = Inputs(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs))
    truths = step(reference.fused_moe, wide, None if upstream is None else upstream.double(), learning)

    def errors(layer: Layer) -> list[tuple[float, float]]:
        return list(map(error_norms, step(layer, inputs, upstream, learning), truths))

    plain = errors(reference.fused_moe)
    return lambda layer: {
        name: [mine / theirs for mine, theirs in zip(found, allowed, strict=True)]
        for name, found, allowed in zip(_RESULTS, errors(layer), plain, strict=False)
    }


def _check(
    inputs: Inputs, upstream: Tensor | None, peers: Sequence[str], narrow: bool, note: Callable[[str], None]
) -> tuple[dict[str, Layer], dict[str, dict[str, Any]]]:
    """The implementations that run and are right, and a record for each that was asked for."""
    meter = _error_meter(inputs, upstream)
    layers: dict[str, Layer] = {}
    records: dict[str, dict[str, Any]] = {}
    for name in (OURS, *peers):
        note(f"checking {name}")
        if name != OURS and version_of(PEERS[name].package) is None:
            records[name] = {"status": "absent"}
            continue
        try:
            layer = fused_moe if name == OURS else PEERS[name].load(narrow)
            ratios = meter(layer)
        except Exception as error:
            if name == OURS:
                raise
            records[name] = {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:300]}
            continue
        bound = _OUR_BOUND if name == OURS else _PEER_BOUND
        right = all(ratio <= bound for pair in ratios.values() for ratio in pair)
        records[name] = {"status": "ok" if right else "wrong", "error_ratios": ratios}
        if right:
            layers[name] = layer
    return layers, records


def run_workload(
    workload: Workload,
    device: torch.device,
    *,
    peers: Sequence[str],
    narrow: bool,
    graphs: bool,
    note: Callable[[str], None],
) -> dict[str, Any]:
    """Benchmark one workload. `note` hears what is going on. Whatever is wrong is recorded, and not timed."""
    inputs, upstream = make_inputs(workload, device)
    layers, records = _check(inputs, upstream if workload.backward else None, peers, narrow, note)
    records[LIMIT] = {"status": "ok"}
    for name, layer in layers.items():
        if workload.backward:
            records[name]["kept_bytes"] = kept_bytes(layer, _leaves(inputs, learning=True))

    for phase in ("forward", "forward_backward") if workload.backward else ("forward",):
        note(f"timing {phase.replace('_', '+')}")
        both = phase == "forward_backward"
        variants: dict[str, Work] = {
            name: partial(step, layer, inputs, upstream if both else None, workload.backward)
            for name, layer in layers.items()
        }
        variants[LIMIT] = bmm_limit(inputs, both)
        for name in variants:
            records[name]["graph"] = graphs and (name not in PEERS or PEERS[name].capturable)
        # `variants` stays alive: a graph does not hold on to the tensors that it reads.
        timed = {name: captured(work) if records[name]["graph"] else work for name, work in variants.items()}
        for name, timing in measure(timed, device).items():
            records[name][phase] = timing
        del timed, variants
    return {"shape": asdict(workload), "implementations": records}
