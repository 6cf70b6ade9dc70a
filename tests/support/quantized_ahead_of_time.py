"""Compile the GEMMs of quantized layers for one architecture, as ahead_of_time.py does. Prints a JSON line for each."""

import json
import sys
from dataclasses import replace
from functools import partial

import torch
import triton

from sparsemesh import Activation
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.check.compile_only import compile_only
from sparsemesh.tools.moe.cases import Layer

QWEN = Layer(2048, 768, 128, 8)
CAPPED = replace(QWEN, activation=Activation("swiglu_softcap"))
GPT_OSS = Layer(2880, 2880, 32, 4, activation=Activation("gpt_oss"), interleaved=True, bias=True)
# By architecture: a layer, its format, the tokens, and the pass. Many tokens take the tiles with the fewest registers
# to spare, and NF4 and FP8 need the most.
PROBLEMS = {
    "sm_90": [
        (GPT_OSS, "fp8", 8192, FORWARD),
        (GPT_OSS, "nf4", 8192, BACKWARD),
        (QWEN, "mxfp4", 32, FORWARD),
        (QWEN, "nf4", 1, FORWARD),
        (CAPPED, "int4", 16, BACKWARD),
        (replace(QWEN, dtype=torch.float16), "int4", 512, FORWARD),  # Triton's, whose MMAs take A from registers.
        (replace(QWEN, fp8=True), "mxfp4", 16, BACKWARD),
        (replace(QWEN, fp8=True), "mxfp4", 256, FORWARD),
        (replace(QWEN, fp8=True), "mxfp4", 2048, BACKWARD),
        (replace(CAPPED, fp8=True), "mxfp4", 4096, BACKWARD),
        (replace(CAPPED, fp8=True, expert_width=704), "mxfp4", 4096, BACKWARD),
        (replace(GPT_OSS, fp8=True), "mxfp4", 8192, BACKWARD),
        (replace(GPT_OSS, fp8=True, ranks=(16, 16)), "fp8", 8192, FORWARD),
        (replace(QWEN, fp8=True, dtype=torch.float16), "mxfp4", 16, BACKWARD),
    ],
    "sm_100": [(GPT_OSS, "mxfp4", 8192, FORWARD), (replace(QWEN, fp8=True), "fp8", 16, BACKWARD)],
    "portable": [
        (GPT_OSS, "mxfp4", 8192, FORWARD),
        (QWEN, "nf4", 8192, BACKWARD),
        (replace(QWEN, pair=True, expert_width=29), "int4", 16, FORWARD),  # An odd width takes the shortest steps.
        (replace(QWEN, dtype=torch.float16), "fp8", 16, FORWARD),
        (replace(QWEN, fp8=True), "mxfp4", 16, FORWARD),
    ],
}


def launch(layer, format, tokens, op, gpu):
    meta = torch.device("meta")
    case = layer.case(layer.parameters(meta), layer.route(tokens, 0, meta)).quantize(format)
    name = op.heuristic(layer.shape(tokens)._replace(format=format), gpu)
    case.bare_pass(op is BACKWARD, gpu)(op.configs[name])


if __name__ == "__main__":
    gpu = TYPICAL_GPUS[sys.argv[1]]
    for layer, format, tokens, op in PROBLEMS[sys.argv[1]]:
        for binary in compile_only(partial(launch, layer, format, tokens, op, gpu), gpu):
            print(json.dumps({"format": format, "misfit": binary.misfit(gpu), **binary._asdict()}))
    print(json.dumps({"triton": triton.__version__}))
