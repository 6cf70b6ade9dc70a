"""Every config of every menu, and every layout, compiled ahead of time for each architecture."""

import re
import sys
from pathlib import Path

import pytest
from ahead_of_time import CONFIGS
from menus import printed_by

from sparsemesh import moe

SCRIPT = Path(__file__).parents[1] / "support" / "ahead_of_time.py"
TRITON_GEMMS = {"_up_kernel", "_project_kernel", "_activation_backward_kernel", "_weight_gradient_kernel"}
HOPPER_GEMMS = {"up", "project", "activation_backward", "weight_gradient"}
LORA_KERNELS = {"_shrink_kernel", "_factor_gradients_kernel", "_copy_factors_kernel"}


def compiled(*arguments, triton=""):
    *kernels, summary = printed_by(SCRIPT, *arguments, triton=triton)
    assert [kernel for kernel in kernels if kernel["misfit"]] == []
    return kernels, summary


def using(instruction, kernels, problem):
    return {k["kernel"] for k in kernels if k["problem"] == problem and instruction in k["tensor_cores"]}


@pytest.mark.parametrize(
    ("arch", "instruction", "gemms"),
    [
        ("sm_90", "wgmma.mma", HOPPER_GEMMS),
        ("portable", "mma.sync", TRITON_GEMMS),
        ("sm_100", "tcgen05.mma", TRITON_GEMMS),
    ],
)
def test_the_kernels_fit_do_not_spill_and_fall_into_few_buckets(arch, instruction, gemms):
    kernels, summary = compiled(arch)
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert using(instruction, kernels, "clamped-transposed-lora") - LORA_KERNELS == gemms
    assert {kernel["kernel"] for kernel in kernels if "lora" in kernel["problem"]} >= LORA_KERNELS
    assert [kernel for kernel in kernels if kernel["kernel"] in HOPPER_GEMMS and not kernel["tensor_cores"]] == []
    for problem, configs in CONFIGS[90].items() if arch == "sm_90" else ():  # None has fallen to its stand-in.
        is_hoppers = [name in using(instruction, kernels, problem) for name in ("up", "activation_backward")]
        assert is_hoppers == [str(name).startswith("hopper") for name in configs], problem
    # A new token count compiles nothing unless it changes the config, or the sort from one launch to three.
    assert summary["buckets"] == summary["choices"]
    assert summary["buckets"] <= 7 if arch == "sm_90" else summary["buckets"] == 4


@pytest.mark.parametrize("version", ["3.6", "3.9"])
def test_the_triton_kernels_compile_under_the_oldest_and_the_newest_triton(version):
    folder = Path(sys.prefix) / f"triton-{version}"
    if not folder.is_dir():
        pytest.skip("`make test` installs these")
    kernels, summary = compiled("sm_90", "--triton-only", triton=version)
    assert summary["triton"].startswith(version)
    assert using("wgmma.mma", kernels, "gpt-oss") == TRITON_GEMMS
    sources = "".join(path.read_text() for path in Path(moe.__file__).parent.glob("**/triton/*.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", sources))


def test_no_kernel_needs_a_stack_on_sm_120_under_the_oldest_triton():
    if not (Path(sys.prefix) / "triton-3.6").is_dir():
        pytest.skip("`make test` installs it")
    kernels, _ = compiled("sm_120", triton="3.6")
    assert {kernel["kernel"] for kernel in kernels} >= TRITON_GEMMS
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
