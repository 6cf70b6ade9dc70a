"""What FP8 activations promise, as assertions that any backend's tests can make."""

import torch
from hopper_cases import LAYOUTS

from sparsemesh import QuantizedWeight, fused_moe, quantize
from sparsemesh.hopper import launch
from sparsemesh.moe.backends.hopper import gemms
from sparsemesh.moe.quantized import activations

GPT_OSS = LAYOUTS["gpt-oss"] | {"transposed": False}


EXACT = {
    "fp8": ("fp8", None),
    "small scales": ("mxfp4", (101, 127, None)),
    "ordinary scales": ("mxfp4", (114, 140, None)),
    "one scale under those": ("mxfp4", (114, 139, 113)),
    "one scale over those": ("mxfp4", (115, 140, 141)),
}
"""A format, and for MXFP4 its least and largest scale, and that of one block in a slab's second K tile."""


def assert_every_code_is_exact(format, exponents, device, config):
    """Unit vectors pass through an identity and relu2, so the output is `down`, and x's gradient twice its transpose.

    MXFP4's scales are up to 2**26 apart, along the rows and down the columns.
    """
    size, generator = 288, torch.Generator().manual_seed(0)
    like = quantize(torch.ones(1, size, size), format)
    codes = torch.randint(256, like.data.shape, generator=generator, dtype=torch.uint8)
    if format == "fp8":
        codes[codes % 128 == 127] = 0
        scales = 2.0 ** torch.tensor([[[-9, 2, 0], [0, -20, 1], [-3, -1, -5]]])
    else:
        least, largest, odd = exponents
        scales = torch.randint(least, largest + 1, like.scales.shape, generator=generator, dtype=torch.uint8)
        scales[0, 155, 6] = odd or least
    down = QuantizedWeight(codes.view(like.data.dtype), scales, format).to(device)
    eye = torch.eye(size, dtype=torch.bfloat16, device=device)
    expected, identity = down.dequantize(eye.dtype)[0], quantize(eye[None], "mxfp4")

    def layer(x):
        choices = eye[:, :1].long() * 0, eye[:, :1] * 0 + 1
        return fused_moe(x, *choices, identity, down, activation="relu2", fp8=True, config=config)

    assert torch.equal(layer(eye), expected.T)
    ones = torch.ones_like(eye, requires_grad=True)
    (grad,) = torch.autograd.grad(layer(ones), ones, eye)
    assert torch.equal(grad, activations.rounded(2 * expected))


def spread_scales(case):
    """Put a few of MXFP4's scales further below their neighbours than e5m2 reaches."""
    for weight in case.quantized.values():
        if weight.format == "mxfp4":
            weight.scales.view(torch.uint8)[:, 3::29, ::2] -= 40


def assert_packs_as_torch(device):
    """Every bfloat16, in blocks of like sizes and in mixed ones, and with a short last block."""
    every = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16)
    finite = every[every.isfinite()]
    mixed = finite[torch.randperm(len(finite), generator=torch.Generator().manual_seed(0))]
    values = torch.cat([every, finite.view(-1, 2, 32, 30).transpose(1, 3).flatten(), mixed])
    tokens = values[: len(values) // 296 * 296].view(-1, 296)[:, :288]
    out, layer = (
        activations.new_rows(tokens, *tokens.shape, tokens.dtype, True).zero_(),
        gemms.Layer(None, None, None, 16),
    )
    launch.run(lambda *given: [gemms.pack(layer, *given)], tokens.device, *launch.views(tokens, out))
    assert torch.equal(out, activations.pack(tokens))


def assert_faults_stay_in_their_token(case, **options):
    """Zeros, an outlier, a NaN and an infinity."""
    case.indices[:5] = case.indices[:5].clamp(min=0)
    clean = case.run(**options)
    for rows in (case.tensors["x"], case.upstream):
        rows[0], rows[1, 3], rows[2, -1], rows[3, 0], rows[4] = 0, 200, torch.nan, torch.inf, torch.nan
    case.indices[4] = -1
    results = case.run(**options)
    for name, result in results.items():
        assert torch.equal(result[5:], clean[name][5:]), name
        assert (result[[0, 4]] == 0).all(), name
        assert result[2:4].isnan().all(), name
    assert results["out"][1].isfinite().all()
