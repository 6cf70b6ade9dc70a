"""Loading and launching kernels, and describing tensors to TMA. The calls into NVIDIA's driver stay here."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from cuda.bindings import driver as cuda

from sparsemesh.core.replay.tape import Place
from sparsemesh.hopper.compiler import Source, compile_source
from sparsemesh.hopper.descriptors import Launch, TensorMap, box_width

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_PORTABLE_CLUSTER = 8
_MAP_TYPES = {
    1: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}
"""By the bytes of an element. A load copies bits and fills with zeros, so nothing else of a dtype matters to it."""
_Attribute = cuda.CUfunction_attribute
_loaded: dict[tuple[Source, int], Any] = {}
_unplaced: set[tuple[Source, int]] = set()
"""Loaded kernels whose clusters the device has no room for."""


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise RuntimeError(f"CUDA error: {results[0].name}")
    return results[-1]


def _enter(device: int) -> None:
    """One of autograd's threads may have had no use for a context yet."""
    if not int(_checked(cuda.cuCtxGetCurrent())):
        _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(device))))))
    _thread.has_context = True


@lru_cache(maxsize=4096)
def _encode(tensor_map: TensorMap | None) -> bytes:
    if tensor_map is None:
        return bytes(_MAP_BYTES)
    dtype = tensor_map.dtype
    made = cuda.cuTensorMapEncodeTiled(
        _MAP_TYPES[dtype.itemsize],
        3,
        tensor_map.address,
        [cuda.cuuint64_t(size) for size in tensor_map.sizes],
        [cuda.cuuint64_t(dtype.itemsize * stride) for stride in tensor_map.strides],
        [cuda.cuuint32_t(size) for size in (box_width(dtype), *tensor_map.box)],
        [cuda.cuuint32_t(1)] * 3,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(made).getPtr(), _MAP_BYTES)


def _grid(blocks: int, threads: int, shared_bytes: int) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    return config


def _place_cluster(kernel: Any, launch: Launch) -> bool:
    """Whether one cluster fits. A slice of a GPU, or one with many units fused off, has no room for the largest."""
    blocks = _checked(cuda.cuFuncGetAttribute(_Attribute.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, kernel))
    if blocks <= 2:
        return True
    if blocks > _PORTABLE_CLUSTER:
        _checked(cuda.cuFuncSetAttribute(kernel, _Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    found = cuda.cuOccupancyMaxActiveClusters(kernel, _grid(blocks, launch.threads, launch.shared_bytes))
    return bool(found[0] != cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE and _checked(found) > 0)


def _load(launches: Sequence[Launch], device: int) -> None:
    """Compile side by side whatever this device does not have yet."""
    missing = {launch.source: launch for launch in launches if (launch.source, device) not in _loaded}
    if not missing:
        return
    # Once the main thread has returned, Python starts no more workers, and the loop below compiles instead.
    with suppress(RuntimeError), ThreadPoolExecutor() as pool:
        list(pool.map(compile_source, missing))
    for source, launch in missing.items():
        module = _checked(cuda.cuModuleLoadData(compile_source(source).cubin))
        kernel = _checked(cuda.cuModuleGetFunction(module, source.path.stem.encode()))
        most_shared = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(kernel, most_shared, launch.shared_bytes))
        if not _place_cluster(kernel, launch):
            _unplaced.add((source, device))
        _loaded[source, device] = kernel


def _argument(launch: Launch) -> memoryview:
    """The struct, in words. It is aligned for its maps, and has room for the padding at its end."""
    content = b"".join([*map(_encode, launch.maps), struct.pack(f"{len(launch.words)}q", *launch.words)])
    room = memoryview(bytearray(len(content) + 2 * _MAP_ALIGNMENT))
    aligned = room[-_address(room) % _MAP_ALIGNMENT :][: len(content)]
    aligned[:] = content
    return aligned.cast("q")


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@lru_cache(maxsize=1024)
def _configure(blocks: int, threads: int, shared_bytes: int, is_early: bool, stream: int) -> Any:
    early = cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = _grid(blocks, threads, shared_bytes)
    config.hStream, config.attrs, config.numAttrs = cuda.CUstream(stream), [early], int(is_early)
    return config


def prepare(launches: Sequence[Launch], device: int) -> Callable[[], None]:
    """A function that starts these launches on torch's current stream. `device` must be current for both.

    Raises Triton's `OutOfResources` for one that does not fit, as Triton's own launches do.
    """
    _enter(device)
    return _starter(launches, [*map(_argument, launches)], device)


def prepare_movable(
    launches: Sequence[Launch], device: int, place: Callable[[int], Place | None], addresses: list[int]
) -> Callable[[], None]:
    """The same for buffers that lie elsewhere at each start, where `addresses` then says.

    `place` tells which of the words are addresses, and in which buffer those and the maps' lie.
    """
    _enter(device)
    arguments, words, maps = [], [], []

    def now(word: int) -> int:
        return addresses[found.buffer] + found.offset if (found := place(word)) else word

    for launch in launches:
        placed = tuple(each and each._replace(address=now(each.address)) for each in launch.maps)
        arguments.append(argument := _argument(launch._replace(maps=placed, words=tuple(map(now, launch.words)))))
        for at, each in enumerate(launch.maps):
            if each and (found := place(each.address)):
                maps.append((cuda.CUtensorMap(_ptr=_address(argument) + at * _MAP_BYTES), *found))
        for at, word in enumerate(launch.words, len(launch.maps) * _MAP_BYTES // 8):
            words += [(argument, at, *found)] if (found := place(word)) else []
    start, replace = _starter(launches, arguments, device), cuda.cuTensorMapReplaceAddress

    def move_and_start() -> None:
        for argument, at, buffer, offset in words:
            argument[at] = addresses[buffer] + offset
        if not _thread.has_context:
            _enter(device)
        for tensor_map, buffer, offset in maps:
            _checked(replace(tensor_map, addresses[buffer] + offset))
        start()

    return move_and_start


def _starter(launches: Sequence[Launch], arguments: list[memoryview], device: int) -> Callable[[], None]:
    _load(launches, device)
    if any((launch.source, device) in _unplaced for launch in launches):
        from triton import OutOfResources

        raise OutOfResources(1, 0, "room for a cluster of blocks")
    pointers = (ctypes.c_void_p * len(launches))(*map(_address, arguments))
    ready = [
        (_loaded[each.source, device], (each.blocks, each.threads, each.shared_bytes, each.early), pointer)
        for each, pointer in zip(launches, count(ctypes.addressof(pointers), 8))
    ]

    def start(kept_alive: object = (pointers, arguments)) -> None:
        if not _thread.has_context:
            _enter(device)
        # The public way to the stream builds an object, which takes as long as a launch.
        stream = torch._C._cuda_getCurrentRawStream(device)
        for kernel, sizes, pointer in ready:
            _checked(cuda.cuLaunchKernelEx(_configure(*sizes, stream), kernel, pointer, 0))

    return start
