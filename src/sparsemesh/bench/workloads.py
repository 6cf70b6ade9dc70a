"""The MoE shapes that are benchmarked, and their inputs."""

from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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


class Inputs(NamedTuple):
    """The positional arguments of `fused_moe`, which every peer takes too."""

    x: Tensor
    indices: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor


def _granite_routing() -> Tensor:
    """What layer 11 of IBM's granite-3.1-1b-a400m-instruct chose for 16 x 512 tokens of `pydoc_data.topics`.

    The file holds layers 0, 11 and 23.
    """
    with resources.files(__package__).joinpath("granite_routing.npz").open("rb") as file:
        return torch.from_numpy(np.load(file)["expert_indices"][1]).long()


def make_inputs(workload: Workload, device: torch.device) -> tuple[Inputs, Tensor]:
    """Seeded bfloat16 inputs that keep every intermediate at unit scale, and a gradient for the output."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(0, scale, generator=generator)

    logits, indices = torch.randn(workload.tokens, workload.experts, device=device, generator=generator).topk(
        workload.top_k
    )
    width, inner = workload.model_width, workload.expert_width
    inputs = Inputs(
        x=normal(workload.tokens, width),
        indices=_granite_routing().to(device) if workload.real_routing else indices,
        weights=logits.softmax(-1).bfloat16(),
        gate_up=normal(workload.experts, 2 * inner, width, scale=width**-0.5),
        down=normal(workload.experts, width, inner, scale=inner**-0.5),
    )
    return inputs, normal(workload.tokens, width)
