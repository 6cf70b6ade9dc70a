"""Compiling the kernels that a function would launch, for any GPU and without one. Triton's internals stay here.

The binaries land in Triton's cache under the keys that a real launch looks for.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from sparsemesh.core.devices import GPU
from sparsemesh.hopper import launch as hopper_launch
from sparsemesh.hopper.compiler import compile_source
from sparsemesh.hopper.descriptors import Launch
from sparsemesh.tools.check.sass import overwritten_operand

_TENSOR_MEMORY_COLUMNS = 512


class Binary(NamedTuple):
    """What a compiled kernel asks of the GPU."""

    kernel: str
    key: str
    shared_memory: int
    tensor_memory: int
    spilled: int
    """Bytes of stack a thread."""
    tensor_cores: tuple[str, ...]
    """The families of matrix instruction that it uses."""
    fault: str | None = None
    """What its compiler is known to get wrong, and did."""

    def misfit(self, gpu: GPU) -> str | None:
        """Why it cannot be launched, or must not be."""
        if self.fault:
            return f"is miscompiled: in {self.kernel}, {self.fault}"
        if self.shared_memory > gpu.shared_memory:
            return (
                f"does not fit: {self.kernel} needs {self.shared_memory} of {gpu.shared_memory} bytes of shared memory"
            )
        if self.tensor_memory > _TENSOR_MEMORY_COLUMNS:
            return f"does not fit: {self.kernel} needs {self.tensor_memory} of {_TENSOR_MEMORY_COLUMNS} tensor columns"
        return None


class _Driver:
    """As much of a driver as compiling asks for. Triton keeps kernels by device, so each architecture poses as one."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.arch, 32)


def compile_only(work: Callable[[], object], gpu: GPU, launchers: bool = False) -> list[Binary]:
    """Run `work`, compiling each kernel instead of launching it. The process is of no use for launches afterwards.

    With `launchers`, which needs NVIDIA's driver, also build the C stub through which Triton 3.6 calls each kernel.
    """
    import triton
    from triton.runtime.jit import JITFunction

    kernels, planned = [], list[Launch]()
    launch, run = JITFunction.run, hopper_launch.run
    hopper_launch.run = lambda plan, device, *arguments: planned.extend(plan(*arguments))
    triton.runtime.driver.set_active(_Driver(gpu.arch))
    JITFunction.run = lambda self, *args, **options: kernels.append(launch(self, *args, **options | {"warmup": True}))
    try:
        work()
    finally:
        JITFunction.run, hopper_launch.run = launch, run
    if launchers and triton.__version__.startswith("3.6."):
        from triton.backends.nvidia.driver import CudaLauncher

        for kernel in kernels:
            CudaLauncher(kernel.src, kernel.metadata)
    return [*map(_describe, dict.fromkeys(kernels)), *dict.fromkeys(map(_describe_hopper, planned))]


def _describe_hopper(launch: Launch) -> Binary:
    """A kernel whose MMAs ptxas has serialised does not count as using the tensor cores."""
    compiled = compile_source(launch.source)
    is_skinny = launch.source.path.stem.startswith("skinny")
    has_wgmma = bool(launch.maps) and launch.source.path.stem != "repack"
    instructions = ("wgmma.mma",) if has_wgmma and not compiled.serialized else ("mma.sync",) * is_skinny
    # The other kernels wait for all their MMAs before they go on, and listing each would take a second.
    may_race = has_wgmma and "Quantized" in dict(launch.source.constants)
    race = overwritten_operand(_dump(compiled.cubin, "-sass")) if may_race else None
    return Binary(launch.source.path.stem, compiled.key, launch.shared_bytes, 0, compiled.spilled, instructions, race)


def _dump(cubin: bytes, option: str) -> str:
    import triton

    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
        command = [tools.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def _repeated_terms(ttgir: str) -> str | None:
    """Four threads share a row of an MMA's operand. In too short a dot, Triton gives some of them the same terms."""
    for length, each in re.findall(r"tt\.dot .*: tensor<\d+x(\d+)x\w+, #ttg\.dot_op<\{[^}]*kWidth = (\d+)", ttgir):
        if int(length) < 4 * int(each):
            return f"a dot over {length} terms gives each of four threads {each}"
    return None


@cache
def _describe(kernel: Any) -> Binary:
    usage = _dump(kernel.asm["cubin"], "-res-usage")
    has_a_in_registers = re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", kernel.asm["ptx"])
    return Binary(
        kernel=kernel.name,
        key=kernel.hash,
        shared_memory=kernel.metadata.shared,
        tensor_memory=getattr(kernel.metadata, "tmem_size", None) or 0,
        spilled=int(re.findall(r"STACK:(\d+)", usage)[0]),
        tensor_cores=tuple(sorted(set(re.findall(r"\s(mma\.sync|wgmma\.mma|tcgen05\.mma)", kernel.asm["ptx"])))),
        fault=_repeated_terms(kernel.asm["ttgir"])
        or (overwritten_operand(_dump(kernel.asm["cubin"], "-sass")) if has_a_in_registers else None),
    )
