"""Loading and launching kernels, and describing tensors to TMA. The calls into NVIDIA's driver stay here."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from cuda.bindings import driver as cuda

from sparsemesh.hopper.compiler import Source, compile_source

if TYPE_CHECKING:
    from sparsemesh.hopper.launch import TensorMap

_MAP_BYTES = 128
_SIDES = Source(Path(__file__).with_name("sides.cu"), ())
PROMOTION = 2


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise RuntimeError(f"CUDA error: {results[0].name}")
    return results[-1]


def current_stream(device: int) -> int:
    """The handle of torch's current stream. The public way builds an object, which takes as long as a launch."""
    stream: int = torch._C._cuda_getCurrentRawStream(device)  # type: ignore[attr-defined]
    return stream


@lru_cache(maxsize=4096)
def encode(tensor_map: "TensorMap | None") -> bytes:
    """The bytes that a kernel takes. The allocator hands out the same addresses at every step, hence the cache."""
    if tensor_map is None:
        return bytes(_MAP_BYTES)
    made = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        tensor_map.address,
        [cuda.cuuint64_t(size) for size in tensor_map.sizes],
        [cuda.cuuint64_t(2 * stride) for stride in tensor_map.strides],
        [cuda.cuuint32_t(size) for size in (64, *tensor_map.box)],
        [cuda.cuuint32_t(1)] * 3,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion(PROMOTION),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(made).getPtr(), _MAP_BYTES)


@lru_cache(maxsize=1024)
def _launch_config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    early = cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cuda.CUstream(stream)
    config.attrs, config.numAttrs = [early], 1
    return config


class Kernel:
    """A kernel of one argument, on the current device. It may start early, so it must `wait_for_earlier_kernel`."""

    def __init__(self, source: Source, shared_bytes: int) -> None:
        self._module = _checked(cuda.cuModuleLoadData(compile_source(source).cubin))
        self._function = _checked(cuda.cuModuleGetFunction(self._module, source.path.stem.encode()))
        most_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(self._function, most_shared, shared_bytes))
        self._shared_bytes = shared_bytes

    def address_of(self, variable: str) -> int:
        """Where a `__device__` variable of its file lies."""
        failure, address, _ = cuda.cuModuleGetGlobal(self._module, variable.encode())
        return int(_checked((failure, address)))

    def launch(self, blocks: int, threads: int, stream: int, argument: bytes) -> None:
        """`argument` may leave out the padding at its end."""
        pointers = ctypes.c_char_p(argument + bytes(64))
        config = _launch_config(blocks, threads, self._shared_bytes, stream)
        _checked(cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))


_loaded: dict[tuple[Source, int], Kernel] = {}
_sides: dict[int, int] = {}


def load(sources: Sequence[Source], device: int, shared_bytes: int) -> list[Kernel]:
    """The kernels of these files, compiled side by side where needed. `device` must be the current one."""
    if not int(_checked(cuda.cuCtxGetCurrent())):  # One of autograd's threads may have had no use for a context yet.
        _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(device))))))
    if missing := {source for source in sources if (source, device) not in _loaded}:
        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_source, missing))
        for source in missing:
            _loaded[source, device] = Kernel(source, shared_bytes)
    return [_loaded[source, device] for source in sources]


def find_sides(device: int, multiprocessors: int) -> int:
    """The address of the table that sides.cu fills. Until it has run, once and never in a graph, all are on one side."""
    if device in _sides:
        return _sides[device]
    (kernel,) = load([_SIDES], device, 0)
    if not torch.cuda.is_current_stream_capturing():
        kernel.launch(2 * multiprocessors, 1, current_stream(device), b"")
        _sides[device] = kernel.address_of("found")
    return kernel.address_of("found")
