"""Compile, without a GPU, the kernels that `fused_moe` would launch on a GPU. Prints one JSON line a kernel.

Run it as `python ahead_of_time.py MENU`, in a process of its own: the interpreter and the compiler cannot share one.
With `--triton-only` after that, the Triton kernels stand in for the Hopper ones, on two problems that launch them all.
The menu "sm_120" is the portable one on that GPU, for a small layer.
"""

import json
import sys
from functools import partial

import torch
import triton

from sparsemesh import LoRA, fused_moe
from sparsemesh.core import backends
from sparsemesh.core.devices import GPU, TYPICAL_GPUS
from sparsemesh.moe import dispatch
from sparsemesh.moe.backends.hopper import sort
from sparsemesh.moe.backends.triton.reductions import routing_gradient
from sparsemesh.moe.backends.triton.routing import FEW_SLOTS
from sparsemesh.moe.menu import BACKWARD, FORWARD, FP8_CONFIGS
from sparsemesh.moe.parallel.collectives.backends import triton as collectives
from sparsemesh.moe.parallel.terms import COLUMNS
from sparsemesh.moe.problem import WHOLE, new_routing
from sparsemesh.tools.check.compile_only import compile_only
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.probe import MoEProbe, Problem

# name: (T, H, I, E, K, options). Between them they reach every layout.
PROBLEMS = {
    "many-rows": (8192, 2048, 768, 128, 8, {}),
    "float32": (8192, 2048, 768, 128, 8, {"dtype": torch.float32}),
    "autocast": (8192, 2048, 768, 128, 8, {"autocast": True}),
    "pair": (
        8192,
        4096,
        14336,
        8,
        2,
        {"activation": "swiglu_softcap", "pair": True, "bias": True, "dtype": torch.float16},
    ),
    "gpt-oss": (8192, 2880, 2880, 32, 4, {"activation": "gpt_oss", "interleaved": True, "flip": True, "bias": True}),
    "ungated": (8192, 2688, 3712, 128, 6, {"activation": "relu2"}),
    "clamped-transposed-lora": (
        8192,
        2048,
        2880,
        32,
        4,
        {"activation": "swiglu_clamp_after", "flip": True, "bias": True, "ranks": (24, 24)},
    ),
    "odd": (8192, 2047, 2077, 128, 8, {"bias": True}),
}
PORTABLE_AS_IT_IS = ("float32", "odd")
"""They take the one config for awkward layers, which uses nothing that is new in sm_100."""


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
    factors = []
    for rank, rows, columns in zip(options.pop("ranks", (0, 0)), (both, width), (width, inner), strict=True):
        as_peft = torch.empty(experts, rank, columns), torch.empty(rows, rank, experts).permute(2, 0, 1)
        factors += [each.requires_grad_() if rank else None for each in as_peft]
    if any(each is not None for each in factors):
        options["lora"] = LoRA(*factors, scale=2.0)
    indices = torch.empty(tokens, top_k, dtype=torch.int64)
    with torch.autocast("cpu", enabled=autocast):
        out = fused_moe(
            leaf(tokens, width), indices, leaf(tokens, top_k), gate_up, leaf(experts, width, inner), **options
        )
    out.backward(torch.empty_like(out))


def spread_step():
    """The kernels of expert parallelism on collectives, for Qwen3-30B on 8 ranks."""
    indices, table = torch.empty(64, 8, dtype=torch.int64), torch.empty(2, 8, COLUMNS, dtype=torch.int32)
    slots, words, rows = indices.int(), indices.short(), torch.empty(64, 2048, dtype=torch.bfloat16)
    collectives.count(indices, table, 16, 0)
    collectives.place(indices, words, table, slots, words, 16, 0, None)
    collectives.admit(words, table, slots, words, 0, 4)
    collectives.dispatch(rows, slots, rows, rows, 0, slots)
    collectives.send_back(slots, 0, 64, rows, None, rows.float(), returned := rows.new_empty(64, 2064))
    collectives.collect(slots, 0, 64, returned, rows, rows)
    routing_gradient(rows[:, :6].float(), rows, None, new_routing(indices, 16, 64), WHOLE, rows[:, 0].float())


def fp8_step(gpu):
    """Forward with FP8 activations, whose tile leaves the packing to a kernel of its own. LoRA reads packed rows."""
    layer, meta = Layer(2048, 768, 128, 8, ranks=(0, 16), format="fp8", fp8=True), torch.device("meta")
    layer.case(layer.parameters(meta), layer.route(16, 0, meta)).bare_pass(False, gpu)(FORWARD.configs["fp8-16"])


def on_sm_120():
    gpu = GPU("NVIDIA GeForce RTX 5090", 120, 170, 99 * 1024)
    dispatch.gpu_of = lambda device: gpu
    dispatch.kernels_run = lambda *_: True
    for binary in compile_only(partial(step, 16, 256, 128, 8, 2, {}), gpu):
        print(json.dumps({"misfit": binary.misfit(gpu), **binary._asdict()}))
    print(json.dumps({"triton": triton.__version__}))


def main(gpu, triton_only):
    dispatch.gpu_of = lambda device: gpu
    dispatch.kernels_run = lambda *_: True
    usual = Layer(*PROBLEMS["many-rows"][1:5])
    left_out = PORTABLE_AS_IT_IS if gpu.arch == 100 else ()
    works = {name: partial(step, *problem) for name, problem in PROBLEMS.items() if name not in left_out}
    for probe in (MoEProbe(Problem(usual, 8192), backward) for backward in (False, True)):
        names = [name for name in probe.op.menu(gpu) if name not in FP8_CONFIGS]
        works |= {f"{probe.op.name} {name}": partial(probe.trace, name, gpu) for name in names}
    if triton_only:
        backends.why_missing = lambda: "left out"
        # The largest tiles, with biases beside them, leave the least room. Few tokens take short tiles and one sort.
        few_rows = partial(step, 16, *PROBLEMS["many-rows"][1:5], {"ranks": (0, 16)})
        works = {
            "gpt-oss": works["gpt-oss"],
            "few-rows": few_rows,
            "spread": spread_step,
            "fp8": partial(fp8_step, gpu),
        }
    for name, work in works.items():
        for binary in compile_only(work, gpu):
            print(json.dumps({"problem": name, "misfit": binary.misfit(gpu), **binary._asdict()}), flush=True)

    binaries, configs = set(), set()
    for tokens in () if triton_only else (1, 2, 3, 16, 17, 192, 193, 256, 1000, 1536, 1537, 4096, 8191):
        compiled = compile_only(partial(step, tokens, *PROBLEMS["many-rows"][1:]), gpu)
        binaries.add(frozenset(binary.key for binary in compiled))
        shape = usual.shape(tokens)
        in_one = sort.suits(shape.rows, usual.experts, gpu, False) if gpu.arch == 90 else shape.rows <= FEW_SLOTS
        configs.add((*(op.choose(shape, gpu).name for op in (FORWARD, BACKWARD)), in_one))
    print(json.dumps({"buckets": len(binaries), "choices": len(configs), "triton": triton.__version__}))


if __name__ == "__main__":
    if sys.argv[1] == "sm_120":
        on_sm_120()
    else:
        main(TYPICAL_GPUS[sys.argv[1]], "--triton-only" in sys.argv)
