"""The Hopper kernel's steps across blocks: every shipped config, and that each barrier is seen to be needed."""

import pytest
import torch
from cuda_on_cpu import KernelError

from sparsemesh import select_pools
from sparsemesh.selection import reference
from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.selection.planes import HARD_PLANES, plane

pytestmark = pytest.mark.usefixtures("dirty_memory")
SMALL = {"blocks": 4, "warps": 4, "keys": 4, "hopper": True}
ROUND_BARRIER = "CLUSTER == 1 ? __syncthreads() : publish_to_cluster();"

# Each block sleeps up to 32 microseconds of its own before it counts, and again before it reads the others' counts.
_SLEEP = "__nanosleep((blockIdx.x * 8 + {}) * 2654435761u >> 17);"
DELAYS = (
    (
        "Histogram& histogram = histograms[round];",
        f"{_SLEEP.format('round')} Histogram& histogram = histograms[round];",
    ),
    ("merge(histogram.groups,", f"{_SLEEP.format('round + 4')} merge(histogram.groups,"),
)
# The blocks still meet as they start and end, so that a GPU gives wrong indices and no fault.
NO_ROUND_BARRIER = ((ROUND_BARRIER, "__syncthreads();"), ("wait_for_earlier_kernel();", "sync_cluster_relaxed();"))


def is_exact(name, rows, count, device):
    scores = plane(name, rows, count, 200, torch.device(device))
    arguments = {"select_k": 200, "pool": 4, "first_pos": 4 * count}
    return torch.equal(select_pools(scores, **arguments), reference.select_pools(scores, **arguments))


@pytest.mark.parametrize("name", [name for name, config in SELECT.configs.items() if config.hopper])
def test_a_config_is_exact_on_rows_that_it_holds_and_on_longer_ones(hopper, force, name):
    force(name)
    held = SELECT.configs[name].blocks * SELECT.configs[name].tile
    assert is_exact("causal", 1, held, hopper)
    assert is_exact("crowded", 1, held + 1, hopper)


def test_a_block_may_have_fewer_warps_than_its_cluster_has_blocks(hopper, force):
    force(SMALL | {"blocks": 16})
    assert all(is_exact(name, 2, 8000, hopper) for name in HARD_PLANES)


@pytest.mark.parametrize("barrier", [True, False], ids=["as it is", "without its barrier"])
def test_delays_in_each_block_change_nothing_unless_a_barrier_is_missing(hopper, force, edit_kernel, barrier):
    edit_kernel(*DELAYS, *(() if barrier else NO_ROUND_BARRIER))
    rows, repeats = (64, 20) if hopper == "cuda" else (8, 1)
    for config, count in [(SMALL, 2048), *[("hopper-16x16384", 2**18)] * (hopper == "cuda")]:
        force(config)
        assert all(is_exact(name, rows, count, hopper) for name in HARD_PLANES for _ in range(repeats)) == barrier


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("__syncthreads();\n  admit_next_kernel", "admit_next_kernel", id="after zeroing"),
        pytest.param("__syncthreads();\n#pragma unroll", "\n#pragma unroll", id="after counting"),
        pytest.param("__syncthreads();\n}", "}", id="after merging"),
        pytest.param("__syncthreads();\n    threshold = agreed", "threshold = agreed", id="after narrowing"),
        pytest.param("__syncthreads();\n\n  Counts earlier", "Counts earlier", id="after tallying"),
        pytest.param("__syncwarp();\n  // The bound", "// The bound", id="after listing"),
        pytest.param("if (CLUSTER > 1) wait_for_cluster();", "", id="before exiting"),
    ],
)
def test_hostile_orders_catch_any_other_missing_barrier(emulated, force, edit_kernel, old, new):
    edit_kernel((old, new))
    force(SMALL)
    try:
        caught = not all(is_exact(name, 16, 2048, emulated) for name in HARD_PLANES)
    except KernelError:
        caught = True
    assert caught
