"""Every config of every menu, and every layout, compiled ahead of time for each architecture."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "ahead_of_time.py"
PRODUCTS = {"_up_kernel", "_project_kernel", "_activation_backward_kernel", "_matrix_gradient_kernel"}


@pytest.mark.parametrize(
    ("arch", "instruction"), [("portable", "mma.sync"), ("sm_90", "wgmma.mma"), ("sm_100", "tcgen05.mma")]
)
def test_the_kernels_fit_do_not_spill_and_fall_into_few_buckets(arch, instruction):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, SCRIPT, arch], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    *kernels, summary = map(json.loads, result.stdout.splitlines())
    assert [kernel for kernel in kernels if kernel["misfit"]] == []
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    large = [kernel for kernel in kernels if kernel["problem"] == "many-rows"]
    assert {kernel["kernel"] for kernel in large if instruction in kernel["tensor_cores"]} == PRODUCTS
    # A new token count compiles nothing unless it changes the config: by the table on Hopper, elsewhere by the rule.
    assert summary["buckets"] == summary["choices"]
    assert summary["buckets"] <= 6 if arch == "sm_90" else summary["buckets"] == 3
