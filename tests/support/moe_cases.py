"""Small MoE problems, and the accuracy rule as assertions."""

from dataclasses import replace

import torch

from sparsemesh import Activation, QuantizedWeight, fused_moe, quantize
from sparsemesh.moe import reference
from sparsemesh.moe.activation import as_activation
from sparsemesh.moe.configs import SKEW
from sparsemesh.tools.check.accuracy import inaccuracy
from sparsemesh.tools.moe.cases import FACTORS, Layer
from sparsemesh.tools.moe.probe import rounded_otherwise

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's bfloat16 is silently wrong.
HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16
# Activation times routing weight underflows in the first, and overflows in the second.
FLOAT16_SCALES = [
    {"x": 0.01, "weights": 0.01, "upstream": 1024},
    {"x": 30, "weights": 100, "down": 1e-3, "upstream": 1e-3},
]
# Inputs of unit scale reach these limits.
BOUNDED = {
    "clamp-after": Activation("swiglu_clamp_after", 0.6),
    "softcap": Activation("swiglu_softcap", 0.7, up_limit=1.3),
}


def make_case(
    tokens=70, width=64, inner=48, experts=5, top_k=2, *, dtype=HALF, device=KERNEL_DEVICE, seed=0,
    activation="swiglu", config=None, **layout,
):  # fmt: skip
    """Unit-scale inputs, with skewed routing."""
    layer = Layer(width, inner, experts, top_k, dtype, as_activation(activation), **layout)
    device = torch.device(device)
    case = layer.case(layer.parameters(device, seed), layer.route(tokens, SKEW, device, seed), seed)
    case.options |= {"config": config} if config else {}
    return case


def rescaled(case, **factors):
    for name, factor in factors.items():
        (case.upstream if name == "upstream" else case.tensors[name]).mul_(factor)
    return case


def assert_accurate(ours, plain, truth, row_slack=0):
    """Against float64, our error is at most twice plain PyTorch's.

    One token, or a tensor of a few numbers, is no sample: PyTorch may be exact by luck, so we get one more ulp.
    """
    one_token = truth["out"].shape[:-1].numel() == 1
    for name, result in ours.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        few = one_token or truth[name].count_nonzero() < 128
        assert (fault := inaccuracy(name, result, plain[name], truth[name], int(few), row_slack)) is None, fault


def check(case, **options):
    """Hold `fused_moe` to the accuracy rule on a case, and return its results."""
    ours = case.run(**options)
    assert_accurate(ours, case.run(reference.fused_moe), case.double().run(reference.fused_moe))
    return ours


def assert_accurate_in_fp8(ours, case):
    """The accuracy rule, and that the reference rounds the same values."""
    plain, truth = case.run(reference.fused_moe), case.double().run(reference.fused_moe)
    assert_accurate(ours, plain, truth)
    assert (fault := rounded_otherwise(ours, plain, truth)) is None, fault


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def assert_zero_b_changes_no_bit(case, **options):
    zeros = {name: torch.zeros_like(case.tensors[name]) for name in FACTORS[1::2] if name in case.tensors}
    plain = {name: each for name, each in case.tensors.items() if name not in FACTORS}
    cases = (replace(case, tensors=tensors) for tensors in (case.tensors | zeros, plain))
    assert torch.equal(*(each.call(fused_moe, each.leaves(), **options) for each in cases))


def every_weight(format, block=None):
    """A 64 x 64 matrix with every byte but a NaN's, under scales far apart."""
    size, generator = 64, torch.Generator().manual_seed(0)
    like = quantize(torch.ones(1, size, size), format, block=block)
    codes = torch.arange(like.data.nbytes).remainder(256)[torch.randperm(like.data.nbytes, generator=generator)]
    codes = codes.where(codes % 128 < 127, 0) if format == "fp8" else codes
    if like.scales.dtype == torch.uint8:
        scales = torch.linspace(0, 252, like.scales.numel()).to(torch.uint8)
    else:
        scales = torch.logspace(-30, 30, like.scales.numel()).to(like.scales.dtype)
    data = codes.to(torch.uint8).view(like.data.dtype).view_as(like.data)
    return QuantizedWeight(data, scales.view_as(like.scales), format)


def every_code(format, block, dtype, device, **options):
    """Each token is a unit vector that the first matrix and relu2 pass on, so the output should be `down` itself."""
    down = every_weight(format, block).to(device)
    eye = torch.eye(64, dtype=dtype, device=device)
    out = fused_moe(eye, eye[:, :1].long() * 0, eye[:, :1] * 0 + 1, eye[None], down, activation="relu2", **options)
    return out, down.dequantize(dtype)[0].T


def assert_hopper_decodes(format, device, config):
    """Past the stated range, a 4-bit weight is never finite and wrong. NF4's codes and scales are rounded."""
    out, expected = every_code(format, None, torch.bfloat16, device, config=config)
    refused = ~out.isfinite() & (expected.abs().amax(0) >= 2**27) & (format != "fp8")
    atol, rtol = 0 if format == "fp8" else 2**-100, 0.01 if format == "nf4" else 0
    torch.testing.assert_close(out[~refused], expected[~refused], atol=atol, rtol=rtol)
