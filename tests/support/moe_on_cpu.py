"""The layer's Hopper kernels on the CPU emulator. A test module imports the fixture that it needs."""

from itertools import count

import cuda_on_cpu
import pytest
import torch
from hopper_cases import with_counts

from sparsemesh.hopper import launch
from sparsemesh.moe import dispatch
from sparsemesh.moe.backends.hopper.steps import HopperBackend
from sparsemesh.moe.backends.torch import TorchBackend
from sparsemesh.moe.backends.triton import factors
from sparsemesh.moe.configs import to_numbers
from sparsemesh.moe.parallel.chunks import Backward, Forward, SMBudget, sort_slots
from sparsemesh.moe.problem import Call, Kept, Routing, gradients_of
from sparsemesh.moe.quantized.activations import is_packed, pack

needs_emulator = pytest.mark.skipif(
    torch.cuda.is_available() or bool(cuda_on_cpu.why_missing()), reason="needs g++ on x86-64, and no GPU"
)


@pytest.fixture(autouse=True)
def edited(monkeypatch, dirty_memory):
    """By a kernel's name, a folder to take it from. No test here may pass on the Triton kernels instead."""
    folders, seeds = {}, count()

    def run(plan, device, *arguments):
        for step in plan(*arguments):
            path = step.source.path
            source = step.source._replace(path=folders.get(path.stem, path.parent) / path.name)
            cuda_on_cpu.start(step._replace(source=source), next(seeds))

    monkeypatch.setattr(launch, "run", run)
    monkeypatch.setattr("sparsemesh.core.backends.path_on", lambda device: cuda_on_cpu.PATH)
    monkeypatch.setattr(dispatch, "hopper_runs", lambda op, gpu: True)
    yield folders
    assert next(seeds)


def case_of(counts, *sizes, **layout):
    return with_counts(counts, *sizes, dtype=torch.bfloat16, **layout)


@pytest.fixture
def plain_thin_gemms(monkeypatch):
    """The thin GEMMs run in plain PyTorch here, since Triton's interpreter computes bfloat16 wrongly."""

    def on(backend):
        backend._launch()
        return TorchBackend(backend.experts, backend.routing, backend.chunk)

    def copy_factors(pairs):
        for source, target in pairs:
            target.zero_()[:, : source.shape[1]] = source

    monkeypatch.setattr(HopperBackend, "shrink", lambda backend, *given: on(backend).shrink(*given))
    monkeypatch.setattr(HopperBackend, "factor_gradient", lambda backend, *given: on(backend).factor_gradient(*given))
    monkeypatch.setattr(factors, "copy_factors", copy_factors)


def in_chunks(case, chunks, config, with_weights=True):
    """One rank's local experts, with the tokens going to the chunks in turn. Rows are given by slot."""
    x, weights, experts = case.arguments()
    chunk_of_slot = (torch.arange(len(x), device=x.device) % chunks)[:, None].expand_as(case.indices)
    groups = torch.where(case.indices < 0, -1, case.indices * chunks + chunk_of_slot)
    routing = Routing(*sort_slots(groups, experts.sizes[0] * chunks, groups.numel()))
    needed = gradients_of(
        experts, True, with_weights, *(each is not None and not case.quantized for each in experts.tensors)
    )
    call = Call(*map(to_numbers, (config.forward, config.backward)), *[x.dtype] * 3, needed)
    x, upstream = (pack(each) if experts.fp8 else each for each in (x, case.upstream))  # as a transport would
    forward = Forward(x, experts, routing, call, groups.numel(), SMBudget())
    kept = Kept(x, weights, forward.pre, routing)
    backward = Backward(upstream, kept, experts, call, groups.numel(), SMBudget())
    rows, chunk_of_row = routing.row_of_slot[groups >= 0], chunk_of_slot[groups >= 0]
    for chunk in range(chunks):
        forward.run(chunk)
        backward.run(chunk)
        for filled in (each for each in (forward.results, backward.by_row, *backward.rows) if each is not None):
            values = filled[rows].view(len(rows), -1)
            is_dirty = (values == 255).all(1) if is_packed(values) else values.isnan().any(1)
            assert torch.equal(is_dirty, chunk_of_row > chunk)
    return {"results": forward.results[rows], "x": backward.rows.x[rows]}
