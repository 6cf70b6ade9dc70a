"""Each format against its maker's own code, and `quantize`."""

import io
import pickle

import pytest
import torch

from sparsemesh import QuantizedWeight, quantize
from sparsemesh.moe.quantized.formats import FORMATS

DTYPES = [torch.bfloat16, torch.float32]


def weights(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 1, shape[1])[:, None]
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_mxfp4_is_transformers(dtype):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = random_bytes(2, 40, 3, 16), random_bytes(2, 40, 3, low=2, high=250)
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=dtype).mT
    assert torch.equal(QuantizedWeight(blocks, scales, "mxfp4").dequantize(dtype), theirs)
    as_deepseek = QuantizedWeight(blocks.flatten(2).view(torch.int8), scales.view(torch.float8_e8m0fnu), "mxfp4")
    assert torch.equal(as_deepseek.dequantize(dtype), theirs)


@pytest.mark.parametrize("block", [128, 32])
def test_fp8_is_transformers(block):
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    ours = quantize(weights(1, 256, 384), "fp8", block=block)
    theirs = _dequantize_fp8_weight(ours.data[0], ours.scales[0], [block, block], torch.float32)
    assert torch.equal(ours.dequantize(torch.float32)[0], theirs)


@pytest.mark.parametrize(("block", "columns"), [(32, 96), (128, 256), (32, 20)])
def test_int4_is_compressed_tensors(block, columns):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    ours = quantize(weights(1, 24, columns), "int4", block=block)
    codes = unpack_from_int32(ours.data[0], 4, ours.shape[1:])
    assert torch.equal(pack_to_int32(codes, 4), ours.data[0])
    arguments = QuantizationArgs(num_bits=4, strategy="group", group_size=min(block, columns))
    assert torch.equal(ours.dequantize()[0], dequantize(codes, ours.scales[0], args=arguments))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nf4_is_bitsandbytes(dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    given = weights(2, 24, 192, dtype=dtype)
    data, state = functional.quantize_4bit(given, blocksize=64, quant_type="nf4")
    wrapped = QuantizedWeight(data.view(2, 24, 96), state.absmax.view(2, 24, 3), "nf4")
    assert torch.equal(wrapped.dequantize(dtype), functional.dequantize_4bit(data, state))
    ours = quantize(given, "nf4")
    assert torch.equal(ours.scales, wrapped.scales)
    assert torch.equal(ours.data, wrapped.data)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize(("format", "most"), [("fp8", 0.03), ("mxfp4", 0.12), ("int4", 0.1), ("nf4", 0.1)])
def test_quantize_errs_as_little_as_its_bits_allow_at_any_size(format, most, dtype):
    given = weights(2, 131, 203, dtype=dtype).mT.contiguous().mT
    given[1, :128] = 0
    found = quantize(given.requires_grad_(), format)
    back, given = found.dequantize(torch.float64), given.double()
    assert found.shape == given.shape
    assert not back[1, :128].any()
    assert not found.scales.requires_grad
    assert (back - given).norm() < most * given.norm()
    assert torch.equal(found[1:].dequantize(torch.float64), back[1:])


@pytest.mark.parametrize("format", FORMATS)
def test_a_dtypes_largest_weights_stay_finite(format):
    for dtype in (*DTYPES, torch.float16):
        weight = torch.tensor([[[-1.0, 1.0]]], dtype=dtype) * torch.finfo(dtype).max
        assert (quantize(weight, format).dequantize(dtype) / weight - 1).abs().max() < 0.26


def test_pickle_and_torchs_safe_load_give_it_back():
    made = quantize(weights(2, 5, 31), "mxfp4")
    in_e8m0 = QuantizedWeight(made.data, made.scales.view(torch.float8_e8m0fnu), "mxfp4", made.shape)
    for weight in (in_e8m0, quantize(weights(2, 5, 31), "fp8")):
        torch.save(weight, file := io.BytesIO())
        for again in (pickle.loads(pickle.dumps(weight)), torch.load(io.BytesIO(file.getvalue()))):
            assert (again.data.dtype, again.scales.dtype) == (weight.data.dtype, weight.scales.dtype)
            assert torch.equal(again.dequantize(), weight.dequantize())


def test_mxfp4_gives_back_what_it_holds_exactly():
    held = QuantizedWeight(random_bytes(2, 9, 48), random_bytes(2, 9, 3, low=4, high=250), "mxfp4").dequantize()
    assert torch.equal(quantize(held, "mxfp4").dequantize(), held)


@pytest.mark.parametrize("format", FORMATS)
def test_on_the_meta_device_only_shapes_are_made(format):
    found = quantize(torch.empty(1000, 2880, 2880, device="meta"), format)
    assert found.dequantize().shape == found.shape == (1000, 2880, 2880)


DATA, SCALES = random_bytes(2, 8, 32), random_bytes(2, 8, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantizedWeight(DATA, SCALES, "nvfp4"), ValueError, "format must be one of 'fp8', 'mxfp4'"),
        (lambda: QuantizedWeight(DATA, None, "mxfp4"), TypeError, "scales must be a torch.Tensor"),
        (lambda: QuantizedWeight(DATA, SCALES, "nf4"), TypeError, "scales must be torch.float32 in format 'nf4'"),
        (lambda: QuantizedWeight(DATA, SCALES, "fp8"), TypeError, "data must be torch.float8_e4m3fn"),
        (lambda: QuantizedWeight(DATA[0], SCALES[0], "mxfp4"), ValueError, r"data must be \[E, N, K/2\]"),
        (lambda: QuantizedWeight(DATA, SCALES[..., :1], "mxfp4"), ValueError, r"scales must be \[2, 8, 2\]"),
        (lambda: QuantizedWeight(DATA.mT, SCALES, "mxfp4"), ValueError, "contiguous rows"),
        (lambda: QuantizedWeight(DATA, SCALES, "mxfp4", (2, 8, 62)), ValueError, r"shape is \[2, 8, 62\]"),
        (lambda: QuantizedWeight(DATA, SCALES, "mxfp4").to(torch.float16), TypeError, "use .dequantize"),
        (lambda: QuantizedWeight(DATA, SCALES, "mxfp4")[0], TypeError, "slice of experts"),
        (lambda: quantize(torch.ones(8, 8), "nf4"), ValueError, r"weight must be \[E, N, K\]"),
        (lambda: quantize(torch.ones(1, 8, 8), "int4", block=64), ValueError, "block must be 32 or 128"),
        (lambda: quantize(torch.full((1, 8, 8), torch.nan), "fp8"), ValueError, "NaN in expert 0"),
    ],
)
def test_bad_input_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()
