"""The MoE shapes that are benchmarked, and their inputs."""

from dataclasses import dataclass, replace
from importlib import resources

import numpy as np
import torch
from torch import Tensor

from sparsemesh.tools.moe.cases import Case, Layer


@dataclass(frozen=True)
class Workload:
    """One layer's sizes: T, H, I, E and K."""

    tokens: int
    model_width: int
    expert_width: int
    experts: int
    top_k: int
    backward: bool = True
    real_routing: bool = False

    @property
    def layer(self) -> Layer:
        """SwiGLU in bfloat16, in the default layout."""
        return Layer(self.model_width, self.expert_width, self.experts, self.top_k)

    def case(self, device: torch.device, rank: int = 0) -> Case:
        """Seeded inputs at unit scale, with a router's weights. It has no options, so that any peer can take it."""
        layer = replace(self.layer, ranks=(rank, rank))
        best, indices = layer.logits(self.tokens, 0, device).topk(self.top_k)
        case = layer.case(layer.parameters(device), _granite_routing().to(device) if self.real_routing else indices)
        return replace(case, tensors=case.tensors | {"weights": best.softmax(-1).to(layer.dtype)}, options={})


TRAINING_SET = {
    "granite": Workload(8192, 1024, 512, 32, 8, real_routing=True),
    "qwen3-30b": Workload(8192, 2048, 768, 128, 8),
    "olmoe": Workload(16384, 2048, 1024, 64, 8),
    "qwen3-next": Workload(16384, 2048, 512, 512, 10),
    "deepseek-v3-ep8": Workload(4096, 7168, 2048, 32, 8),
    "mixtral": Workload(8192, 4096, 14336, 8, 2),
}
WORKLOADS = TRAINING_SET | {
    "small": Workload(256, 2048, 768, 16, 1),
    "decode": Workload(16, 2048, 768, 128, 8, backward=False),
}
LORA_SET = ("qwen3-30b", "gpt-oss-20b")
# gpt-oss's sizes alone: as SwiGLU in the default layout, it takes the same path through each peer as the others.
LORA_WORKLOADS = {name: each for name, each in WORKLOADS.items() if each.backward} | {
    "gpt-oss-20b": Workload(8192, 2880, 2880, 32, 4)
}


def _granite_routing() -> Tensor:
    """What layer 11 of IBM's granite-3.1-1b-a400m-instruct chose for 16 x 512 tokens of `pydoc_data.topics`.

    The file holds layers 0, 11 and 23.
    """
    with resources.files(__package__).joinpath("granite_routing.npz").open("rb") as file:
        return torch.from_numpy(np.load(file)["expert_indices"][1]).long()
