"""Triton's decoding of 4-bit codes to bfloat16, whose PTX the interpreter cannot run. It is evaluated here."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from moe_cases import every_weight

from sparsemesh.moe.backends.triton import decoding


def fma_pairs(*operands):
    one, other, term = (torch.from_numpy(np.array(each, np.uint32).ravel()).view(torch.bfloat16) for each in operands)
    return (one.double() * other.double() + term.double()).bfloat16().view(torch.uint32).numpy()


def pick_bytes(low, high, places):
    assert not np.any(places & 0x8888)
    both = np.uint64(high) << np.uint64(32) | np.uint64(low)
    return sum((both >> np.uint64(8 * (places >> 4 * at & 7)) & np.uint64(255)) << np.uint64(8 * at) for at in range(4))


INSTRUCTIONS = {
    "and.b32": np.bitwise_and,
    "shr.u32": np.right_shift,
    "lop3.b32": lambda bits, mask, more, table: {0xEA: bits & mask | more}[table],
    "prmt.b32": pick_bytes,
    "fma.rn.bf16x2": fma_pairs,
}


def evaluate(text, constraints, arguments, dtype, is_pure, pack):
    """`tl.inline_asm_elementwise`, for `pack` int32 results and inputs that each fill one register."""
    from triton.runtime.interpreter import TensorHandle

    given = np.broadcast_arrays(*(each.handle.data for each in arguments))
    assert constraints.split(",") == ["=r"] * pack + ["r"] * len(given)
    assert all(each.itemsize * pack == 4 for each in given)
    registers = {f"${pack + at}": each.ravel().copy().view(np.uint32) for at, each in enumerate(given)}
    code = re.sub(r"\.reg[^;]+;", "", getattr(text, "value", text))
    for name, operands in re.findall(r"([a-z][\w.]+) ([^;]+);", code):
        target, *sources = operands.split(", ")
        values = [registers[each] if each in registers else int(each, 0) for each in sources]
        registers[target] = INSTRUCTIONS[name](*values).astype(np.uint32)
    results = np.stack([registers[f"${at}"] for at in range(pack)], 1).view(np.int32).reshape(given[0].shape)
    return tl.tensor(TensorHandle(results, dtype), tl.block_type(dtype, list(results.shape)))


@triton.jit
def decode_kernel(data, scales, out, format: tl.constexpr, blocks: tl.constexpr):
    rows = tl.arange(0, 64)[:, None]
    codes = tl.load(data + rows * 32 + tl.arange(0, 32)[None, :])
    factors = tl.load(scales + rows * blocks + tl.arange(0, blocks)[None, :])
    tl.store(out + rows * 64 + tl.arange(0, 64)[None, :], decoding.decode(codes, factors, format, tl.bfloat16))


@pytest.mark.parametrize("format", ["mxfp4", "int4", "nf4"])
def test_every_code_is_decoded_under_scales_far_apart(format, monkeypatch):
    """NF4's codebook is rounded to bfloat16 here, so a weight may be the neighbour of the nearest."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weight, out = every_weight(format).to(device), torch.empty(1, 64, 64, dtype=torch.bfloat16, device=device)
    if device == "cpu":
        monkeypatch.setattr(tl, "inline_asm_elementwise", evaluate)
    decode_kernel[(1,)](weight.data.view(torch.uint8), weight.scales, out, format, weight.scales.shape[2])
    torch.testing.assert_close(out, weight.dequantize(), atol=0, rtol=2**-7 if format == "nf4" else 0)
