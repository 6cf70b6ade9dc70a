"""The operations of Triton's interpreter that take the most time, with the same results in fewer steps.

Triton moves a tile one element at a time, masked or not, and makes a pointer for each element of a descriptor's block.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

_FIRST_ADDRESS = 64  # NumPy takes no null pointer.


class Handle(interpreter.TensorHandle):
    """Without the check that the data is no wider than the type."""

    def __init__(self, data, dtype):
        self.data, self.dtype, self.attr = data, dtype, {}


def _at(address, dtype, shape, strides):
    interface = {"version": 3, "data": (address, False), "typestr": dtype.str, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@cache
def _memory(dtype):
    """The value at every address."""
    return _at(_FIRST_ADDRESS, dtype, (2**57,), (1,))


def _places(addresses):
    return addresses.view(np.int64) - _FIRST_ADDRESS


def _inside(descriptor, offsets):
    """The part of a block that lies within the tensor: where it is in the block, and its memory."""
    dtype = interpreter._get_np_dtype(descriptor.base.dtype.element_ty)
    assert offsets[-1].data.item() * dtype.itemsize % 16 == 0, "block offset start must be 16-byte aligned"
    address, part, strides = descriptor.base.data.item(), [], []
    for offset, size, stride, length in zip(
        offsets, descriptor.shape, descriptor.strides, descriptor.block_shape, strict=True
    ):
        offset, stride = offset.data.item(), stride.data.item() * dtype.itemsize
        start = max(0, -offset)
        part.append(slice(start, max(start, min(length, size.data.item() - offset))))
        strides.append(stride)
        address += (offset + start) * stride
    shape = tuple(each.stop - each.start for each in part)
    address %= 2**64  # A ragged descriptor counts on that.
    return tuple(part), _at(address, dtype, shape, tuple(strides)) if all(shape) else np.empty(shape, dtype)


class QuickBuilder(interpreter.InterpreterBuilder):
    def binary_op(self, lhs, rhs, op):
        output, dtype = op(lhs.data, rhs.data), lhs.dtype.scalar
        if output.itemsize > lhs.data.itemsize:  # Only then can it be too wide for the type.
            return super().binary_op(lhs, rhs, op)
        return Handle(output, dtype)

    def cast_impl(self, source, to):
        if "bf16" in (source.dtype.scalar.name, to.scalar.name):
            return super().cast_impl(source, to)
        return Handle(source.data.astype(interpreter._get_np_dtype(to.scalar)), to.scalar)

    def create_splat(self, to, scalar):
        if type(scalar.dtype) is tl.block_type or scalar.data.dtype == bool:  # `mend_interpreter` has the latter.
            return super().create_splat(to, scalar)
        data = np.empty(to.shape, interpreter._get_np_dtype(scalar.dtype))
        data[...] = scalar.data
        return Handle(data, scalar.dtype)

    def create_expand_dims(self, tile, axis):
        return Handle(tile.data[(slice(None),) * axis + (None,)], tile.dtype.scalar)

    def create_broadcast(self, tile, shape):
        data = tile.data
        if not data.flags.c_contiguous or data.ndim != len(shape):
            return super().create_broadcast(tile, shape)
        strides = [stride * (size > 1) for size, stride in zip(data.shape, data.strides, strict=True)]
        return Handle(np.ndarray(shape, data.dtype, data, 0, strides), tile.dtype.scalar)

    def create_addptr(self, pointers, offsets):
        data = offsets.data
        if 0 in data.strides:  # What was broadcast is scaled only once.
            data = data[tuple(slice(None if stride else 1) for stride in data.strides)]
        data = data.astype(np.uint64)
        data *= max(1, pointers.dtype.element_ty.primitive_bitwidth // 8)
        return Handle(pointers.data + data, pointers.dtype)

    def create_load(self, pointers, *_):
        dtype = pointers.dtype.element_ty
        return Handle(_memory(interpreter._get_np_dtype(dtype))[_places(pointers.data)], dtype)

    def create_masked_load(self, pointers, mask, other, *_, **__):
        dtype, wanted = pointers.dtype.element_ty, np.asarray(mask.data, bool)
        memory = _memory(interpreter._get_np_dtype(dtype))
        data = np.zeros(wanted.shape, memory.dtype) if other is None else other.data.astype(memory.dtype, order="C")
        data[wanted] = memory[_places(pointers.data[wanted])]
        return Handle(data, dtype)

    def create_masked_store(self, pointers, values, mask, *_):
        wanted = np.asarray(mask.data, bool)
        _memory(values.data.dtype)[_places(pointers.data[wanted])] = values.data[wanted]

    def create_descriptor_load(self, descriptor, offsets, *hints):
        if descriptor.padding != ir.PADDING_OPTION.PAD_ZERO:
            return super().create_descriptor_load(descriptor, offsets, *hints)
        part, memory = _inside(descriptor, offsets)
        data = np.zeros(descriptor.block_shape, memory.dtype)
        data[part] = memory
        return Handle(data, descriptor.base.dtype.element_ty)

    def create_descriptor_store(self, descriptor, values, offsets):
        part, memory = _inside(descriptor, offsets)
        memory[...] = values.data[part]
