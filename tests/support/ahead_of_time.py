"""Compile, without a GPU, the kernels that `fused_moe` would launch on a GPU. Prints one JSON line a kernel.

Run it as `python ahead_of_time.py MENU`, in a process of its own: the interpreter and the compiler cannot share one.
With `--triton-only` after that, the Triton kernels stand in for the Hopper ones, on two problems that launch them all.
The menu "sm_120" is the portable one on that GPU, for a small layer.
"""

import json
import sys
from functools import partial
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction

from sparsemesh import LoRA, MoEConfig, fused_moe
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
    "pair": (
        8192,
        4096,
        14336,
        8,
        2,
        {"activation": "swiglu_softcap", "pair": True, "bias": True, "dtype": torch.float16},
    ),
    "gpt-oss": (8192, 2880, 2880, 32, 4, {"activation": "gpt_oss", "interleaved": True, "flip": True, "bias": True}),
    # Autocast does write its copies of the matrices, so these are small.
    "ungated-autocast": (512, 384, 640, 8, 6, {"activation": "relu2", "autocast": True}),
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
USUAL = Layer(*PROBLEMS["many-rows"][1:5])
CONFIGS = {
    90: {
        "pair": ("hopper-32", None),  # Its backward is Triton's, in the tiles that stand in for the largest config.
        "gpt-oss": ("hopper-128", "hopper-128"),
        "ungated-autocast": ("hopper-16", "hopper-16"),
        "odd": ("generic", "generic"),
    },
    100: {
        "many-rows": ("16x128", "16x128"),
        "pair": ("64x128", "64x128"),
        "gpt-oss": ("blackwell", "portable"),
        "ungated-autocast": ("portable", "16x128"),
        "clamped-transposed-lora": ("blackwell-copy", "blackwell"),
        "odd": ("generic", "generic"),
    },
    80: {
        "many-rows": ("16x128", "16x128"),
        "float32": ("generic", "generic"),
        "pair": ("64x128", "64x128"),
        "gpt-oss": ("portable", "portable"),
        "ungated-autocast": ("16x128", "16x128"),
        "clamped-transposed-lora": ("portable-copy", "portable"),
    },
}
"""By architecture, the problems that have a forward and a backward config forced on them. The others take the rule's.

The largest tiles take up to ten times as long to compile, and have the fewest registers to spare. So they go to the
layouts that need the most, and the small ones go to the rest. A config that is not named here gets the first problem.
"""


def step(tokens, width, inner, experts, top_k, options, config=None):
    """Forward and backward on CPU tensors that are never touched, and so take no memory."""
    options = options | {"config": config}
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
    if out.requires_grad:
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


def forced(problem, forward, backward):
    """A step, and a forward without gradients, which in Triton is another binary."""
    config = MoEConfig(FORWARD.configs[forward], backward and BACKWARD.configs[backward])
    step(*problem, config)
    with torch.no_grad():
        step(*problem, config)


def every_layout_and_config(gpu):
    configs, works = CONFIGS[gpu.arch], {}
    for name, problem in PROBLEMS.items():
        works[name] = partial(forced, problem, *configs[name]) if name in configs else partial(step, *problem)
    if gpu.arch != 80:  # It takes no tensor cores, and so nothing that is new on these.
        del works["float32"]
    for backward, names in enumerate(zip(*configs.values(), strict=True)):
        probe = MoEProbe(Problem(USUAL, 8192), bool(backward))
        rest = [name for name in probe.op.menu(gpu) if name not in {*names, *FP8_CONFIGS}]
        works |= {f"{probe.op.name} {name}": partial(probe.trace, name, gpu) for name in rest}
    return works | {"one-token": partial(step, 1, *PROBLEMS["many-rows"][1:])}


def every_triton_kernel(gpu):
    """The largest tiles, with biases beside them, leave the least room. Few tokens take short tiles and one sort."""
    backends.why_missing = lambda: "left out"
    return {
        "gpt-oss": partial(step, *PROBLEMS["gpt-oss"]),
        "few-rows": partial(step, 16, *PROBLEMS["many-rows"][1:5], {"ranks": (0, 16)}),
        "spread": spread_step,
        "fp8": partial(fp8_step, gpu),
    }


def would_compile(work, gpu):
    """The keys of the kernels that `work` launches. Call it before this process has compiled any."""
    as_keys = {"_describe": lambda key: key, "_describe_hopper": lambda launch: launch.source}
    with (
        mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, *_: (kernel.fn, key)),
        mock.patch.multiple("sparsemesh.tools.check.compile_only", **as_keys),
    ):
        return frozenset(compile_only(work, gpu))


def buckets(gpu):
    """Over many token counts, how many sets of kernels there are, and how many choices of config and sort."""
    binaries, configs = set(), set()
    for tokens in (1, 2, 3, 16, 17, 192, 193, 256, 1000, 1536, 1537, 4096, 8191):
        binaries.add(would_compile(partial(step, tokens, *PROBLEMS["many-rows"][1:]), gpu))
        shape = USUAL.shape(tokens)
        in_one = sort.suits(shape.rows, USUAL.experts, gpu, False) if gpu.arch == 90 else shape.rows <= FEW_SLOTS
        configs.add((*(op.choose(shape, gpu).name for op in (FORWARD, BACKWARD)), in_one))
    return {"buckets": len(binaries), "choices": len(configs)}


def main(gpu, triton_only):
    dispatch.gpu_of = lambda device: gpu
    dispatch.kernels_run = lambda *_: True
    summary = {} if triton_only else buckets(gpu)
    for name, work in (every_triton_kernel if triton_only else every_layout_and_config)(gpu).items():
        for binary in compile_only(work, gpu):
            print(json.dumps({"problem": name, "misfit": binary.misfit(gpu), **binary._asdict()}), flush=True)
    print(json.dumps(summary | {"triton": triton.__version__}))


if __name__ == "__main__":
    if sys.argv[1] == "sm_120":
        on_sm_120()
    else:
        main(TYPICAL_GPUS[sys.argv[1]], "--triton-only" in sys.argv)
