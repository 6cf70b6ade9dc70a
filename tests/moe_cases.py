"""Random MoE problems, and the accuracy rule."""

from dataclasses import dataclass, field, replace

import torch

from sparsemesh import fused_moe
from sparsemesh.checks.accuracy import error_norms
from sparsemesh.moe import reference
from sparsemesh.moe.activation import as_activation

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's bfloat16 is silently wrong.
HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16


@dataclass
class Case:
    tensors: dict  # Everything that can take a gradient.
    indices: torch.Tensor
    upstream: torch.Tensor
    options: dict = field(default_factory=dict)

    def call(self, function, tensors, **options):
        gate_up = (tensors["gate"], tensors["up"]) if "gate" in tensors else tensors["gate_up"]
        biases = {name: tensor for name, tensor in tensors.items() if name.endswith("bias")}
        arguments = (tensors["x"], self.indices, tensors["weights"], gate_up, tensors["down"])
        return function(*arguments, **biases, **self.options, **options)

    def leaves(self, frozen=()):
        return {name: tensor.detach().requires_grad_(name not in frozen) for name, tensor in self.tensors.items()}

    def run(self, function=fused_moe, frozen=(), **options):
        """The output and the gradients, by name."""
        leaves = self.leaves(frozen)
        out = self.call(function, leaves, **options)
        learning = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        grads = torch.autograd.grad(out, list(learning.values()), self.upstream.to(out.dtype))
        return {"out": out.detach(), **dict(zip(learning, grads, strict=True))}

    def double(self):
        return replace(self, tensors={name: tensor.double() for name, tensor in self.tensors.items()})


def make_case(
    tokens=70, width=64, inner=48, experts=5, top_k=2, *, dtype=HALF, device=KERNEL_DEVICE, seed=0,
    pair=False, transposed=False, bias=False, **options,
):  # fmt: skip
    """Unit-scale inputs, with skewed routing."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator, device=device) * scale).to(dtype)

    def matrices(rows, columns):
        if transposed:
            return normal(experts, columns, rows, scale=columns**-0.5).mT
        return normal(experts, rows, columns, scale=columns**-0.5)

    logits = normal(tokens, experts).float() + torch.linspace(0, 1.5, experts, device=device)
    best, indices = logits.topk(top_k)
    both = inner * (2 if as_activation(options.get("activation", "swiglu")).gated else 1)
    tensors = {"x": normal(tokens, width), "weights": best.softmax(-1).to(dtype), "down": matrices(width, inner)}
    if pair:
        tensors |= {"gate": matrices(inner, width), "up": matrices(inner, width)}
    else:
        tensors["gate_up"] = matrices(both, width)
    if bias:
        tensors |= {"gate_up_bias": normal(experts, both, scale=0.5), "down_bias": normal(experts, width, scale=0.5)}
    return Case(tensors, indices, normal(tokens, width), options)


def assert_accurate(ours, plain, truth):
    """Against float64, our error is at most twice plain PyTorch's.

    One token, or a tensor of a few numbers, is no sample: PyTorch may be exact by luck, so we get one more ulp.
    """
    one_token = truth["out"].shape[:-1].numel() == 1
    for name, result in ours.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        exact = truth[name]
        few = one_token or exact.count_nonzero() < 128
        slack = [torch.finfo(result.dtype).eps * size * few for size in error_norms(0 * exact, exact)]
        found = zip(("whole", "row"), error_norms(result, exact), error_norms(plain[name], exact), slack, strict=True)
        for scope, mine, theirs, allowed in found:
            assert mine <= 2 * theirs + allowed, f"{name}, {scope}: {mine:.3g} against PyTorch's {theirs:.3g}"


def check(case, **options):
    """Hold `fused_moe` to the accuracy rule on a case, and return its results."""
    ours = case.run(**options)
    assert_accurate(ours, case.run(reference.fused_moe), case.double().run(reference.fused_moe))
    return ours


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
