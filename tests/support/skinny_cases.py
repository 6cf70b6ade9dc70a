"""Few tokens on the skinny kernels, against the same on the pipeline's."""

import torch
from hopper_cases import LAYOUTS, MENU, forced, with_counts

from sparsemesh import QuantizedWeight
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe import dispatch, passes
from sparsemesh.moe.problem import WHOLE, new_routing

SKINNY, PIPELINE = forced(MENU["hopper-8"]).forward, forced(MENU["hopper-16"]).forward
GPT_OSS = LAYOUTS["gpt-oss"] | {"transposed": False}

# name: (H, I, the layout, the format and its block). No block of K divides a size, and some H pass the ring of stages.
LAYERS = {
    "default": (712, 72, {}, None),
    "transposed-pair": (584, 40, LAYOUTS["transposed-pair"] | {"bias": True}, None),
    "gpt-oss": (264, 136, LAYOUTS["gpt-oss"], None),
    "float16-ungated": (72, 136, LAYOUTS["ungated"] | {"dtype": torch.float16}, None),
    "mxfp4": (1120, 96, {}, ("mxfp4", 32)),
    "mxfp4-gpt-oss": (352, 288, GPT_OSS, ("mxfp4", 32)),
    "int4-pair": (288, 96, LAYOUTS["softcap-pair"], ("int4", 32)),
    "int4-128-ungated": (64, 544, LAYOUTS["ungated"], ("int4", 128)),
    "nf4": (288, 160, {}, ("nf4", 64)),
    "fp8": (288, 160, LAYOUTS["clamp-after"], ("fp8", 128)),
    "fp8-32-pair": (288, 96, LAYOUTS["pair"], ("fp8", 32)),
}


def case_for(name, counts=(9, 0, 1)):
    """The first expert has two groups of rows, and some slots have no expert and a weight of NaN."""
    width, inner, layout, format = LAYERS[name]
    case = with_counts(counts, width, inner, **{"dtype": torch.bfloat16} | layout)
    case.tensors["weights"][case.indices < 0] = torch.nan
    case = case.quantize(*format) if format else case
    if name == "fp8-32-pair":
        for key, each in case.quantized.items():
            case.quantized[key] = QuantizedWeight(each.data, each.scales.to(torch.float8_e8m0fnu), "fp8")
    return case


def forward(case, config):
    """The output, and all that is defined of what backward would get."""
    x, weights, experts = case.arguments()
    experts, slots = experts.to(x.dtype), case.indices.numel()
    pre, routing = x.new_empty(slots, experts.kept_width), new_routing(case.indices, experts.sizes[0], slots)
    gpu = dispatch.gpu_of(x.device) if x.is_cuda else TYPICAL_GPUS["sm_90"]._replace(sms=3)
    out = dispatch.launch(
        lambda on: passes.sorted_forward(on, x, case.indices, weights, pre), experts, routing, WHOLE, gpu, config
    )
    rows = int(routing.offsets[-1])
    return {"out": out, "pre": pre[:rows], **routing._replace(slot_of_row=routing.slot_of_row[:rows])._asdict()}
