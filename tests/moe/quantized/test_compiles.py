"""The kernels for quantized matrices, compiled ahead of time."""

from collections import Counter
from pathlib import Path

import pytest
from menus import printed_by

SCRIPT = Path(__file__).parents[2] / "support" / "quantized_ahead_of_time.py"


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90", "wgmma.mma"), ("portable", "mma.sync")])
def test_both_gemms_of_each_pass_fit_use_the_tensor_cores_and_do_not_spill(arch, instruction):
    *kernels, _ = printed_by(SCRIPT, arch, triton="3.6")
    assert [kernel for kernel in kernels if kernel["misfit"] or kernel["spilled"]] == []
    gemms = [kernel for kernel in kernels if instruction in kernel["tensor_cores"]]
    assert Counter(kernel["format"] for kernel in gemms) == dict.fromkeys(["fp8", "mxfp4", "int4", "nf4"], 2)
    assert all(kernel["kernel"].endswith("_kernel") == (arch == "portable") for kernel in gemms)
