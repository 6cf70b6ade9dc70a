"""The kernels for quantized matrices, compiled ahead of time."""

from pathlib import Path

import pytest
from menus import printed_by
from quantized_ahead_of_time import PROBLEMS

SCRIPT = Path(__file__).parents[2] / "support" / "quantized_ahead_of_time.py"


@pytest.mark.parametrize("arch", PROBLEMS)
def test_both_gemms_of_each_pass_are_sound_use_the_tensor_cores_and_do_not_spill(arch):
    *kernels, _ = printed_by(SCRIPT, arch, triton="3.6")
    assert [kernel for kernel in kernels if kernel["misfit"] or kernel["spilled"]] == []
    gemms = [kernel for kernel in kernels if kernel["tensor_cores"] and "shrink" not in kernel["kernel"]]
    assert [kernel["format"] for kernel in gemms] == [format for _, format, *_ in PROBLEMS[arch] for _ in range(2)]
    assert sum(not kernel["kernel"].endswith("_kernel") for kernel in gemms) == (24 if arch == "sm_90" else 0)
