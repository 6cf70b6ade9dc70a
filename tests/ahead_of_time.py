"""Compile, without a GPU, every kernel that `fused_moe` would launch on a card. Prints one JSON line a kernel.

Run it as `python ahead_of_time.py ARCH`, in a process of its own: the interpreter and the compiler cannot share one.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sparsemesh import Activation, fused_moe
from sparsemesh.card import Card
from sparsemesh.moe import operators
from sparsemesh.moe.paths import Path

# sm_80's kernels must also fit the consumer cards of its family.
CARDS = {80: Card(80, 108, 99 * 1024), 90: Card(90, 132, 227 * 1024), 100: Card(100, 148, 227 * 1024)}

# name: (T, H, I, E, K, options). Between them they reach every config of the heuristic, and every layout.
PROBLEMS = {
    "few-rows": (16, 2048, 768, 128, 8, {}),
    "some-rows": (512, 2048, 768, 128, 8, {}),
    "many-rows": (8192, 2048, 768, 128, 8, {}),
    "few-tiles": (8192, 1024, 512, 32, 8, {}),
    "wide": (8192, 4096, 14336, 8, 2, {}),
    "float32": (8192, 2048, 768, 128, 8, {"dtype": torch.float32}),
    "autocast": (8192, 2048, 768, 128, 8, {"autocast": True}),
    "pair": (8192, 4096, 14336, 8, 2, {"pair": True, "bias": True, "dtype": torch.float16}),
    "gpt-oss": (8192, 2880, 2880, 32, 4, {"activation": "gpt_oss", "interleaved": True, "flip": True, "bias": True}),
    "ungated": (8192, 2688, 3712, 128, 6, {"activation": "relu2"}),
    "clamped-transposed": (
        8192,
        2048,
        2880,
        32,
        4,
        {"activation": Activation("swiglu", 7), "flip": True, "bias": True},
    ),
    "odd": (8192, 2047, 2077, 128, 8, {"bias": True}),
}


class CompileOnlyDriver:
    def __init__(self, arch):
        self.target = GPUTarget("cuda", arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_instead_of_launching(card):
    """From here on the operators compile their kernels for `card`, and add them to the returned list."""
    compiled, run = [], JITFunction.run
    triton.runtime.driver.set_active(CompileOnlyDriver(card.arch))
    JITFunction.run = lambda self, *args, **kwargs: compiled.append(run(self, *args, **kwargs | {"warmup": True}))
    operators.card_of = lambda device: card
    operators.path_for = lambda device, dtype: Path(True, "compiled only")
    return compiled


def step(tokens, width, inner, experts, top_k, options):
    """Forward and backward on CPU tensors that are never touched, and so take no memory."""
    options = dict(options)
    autocast = options.pop("autocast", False)
    dtype = options.pop("dtype", torch.float32 if autocast else torch.bfloat16)
    flip = options.pop("flip", False)

    def leaf(*shape):
        if flip and len(shape) == 3:
            return torch.empty(shape[0], shape[2], shape[1], dtype=dtype).mT.requires_grad_()
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    both = inner if options.get("activation") == "relu2" else 2 * inner
    pair = options.pop("pair", False)
    gate_up = (leaf(experts, inner, width), leaf(experts, inner, width)) if pair else leaf(experts, both, width)
    if options.pop("bias", False):
        options |= {"gate_up_bias": leaf(experts, both), "down_bias": leaf(experts, width)}
    indices = torch.empty(tokens, top_k, dtype=torch.int64)
    with torch.autocast("cpu", enabled=autocast):
        out = fused_moe(
            leaf(tokens, width), indices, leaf(tokens, top_k), gate_up, leaf(experts, width, inner), **options
        )
    out.backward(torch.empty_like(out))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", dump)[1]),
        "tensor_cores": sorted(set(re.findall(r"\s(mma\.sync|wgmma\.mma|tcgen05\.mma)", kernel.asm["ptx"]))),
    }


def main(arch):
    compiled = compile_instead_of_launching(CARDS[arch])
    for name, problem in PROBLEMS.items():
        step(*problem)
        for kernel in {kernel.hash: kernel for kernel in compiled}.values():
            print(json.dumps({"problem": name, "limit": CARDS[arch].shared_memory, **describe(kernel)}), flush=True)
        compiled.clear()
    binaries = []
    for tokens in (1, 2, 3, 16, 17, 192, 193, 256, 1000, 1536, 1537, 4096, 8191):
        step(tokens, *PROBLEMS["many-rows"][1:])
        binaries.append(frozenset(kernel.hash for kernel in compiled))
        compiled.clear()
    print(json.dumps({"buckets": len(set(binaries))}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
