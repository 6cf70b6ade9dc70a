"""Every config of the heuristic, compiled ahead of time for each architecture."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "ahead_of_time.py"
PRODUCTS = {"_up_kernel", "_project_kernel", "_activation_backward_kernel", "_matrix_gradient_kernel"}


@pytest.mark.parametrize(("arch", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma"), (100, "tcgen05.mma")])
def test_the_kernels_fit_do_not_spill_and_fall_into_few_buckets(arch, instruction):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, SCRIPT, str(arch)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    *kernels, summary = map(json.loads, result.stdout.splitlines())
    assert [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]] == []
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    large = [kernel for kernel in kernels if kernel["problem"] == "many-rows"]
    assert {kernel["kernel"] for kernel in large if instruction in kernel["tensor_cores"]} == PRODUCTS
    assert summary["buckets"] == 3
