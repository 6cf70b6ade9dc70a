"""The layouts, tilings and routings on which the layer's Hopper kernels are tested."""

from dataclasses import replace

import pytest
import torch
from moe_cases import BOUNDED, make_case

from sparsemesh import MoEConfig
from sparsemesh.hopper import launch
from sparsemesh.moe.menu import BACKWARD, FORWARD

LAYOUTS = {
    "default": {},
    "pair": {"pair": True, "bias": True},
    "transposed": {"transposed": True, "activation": "geglu_tanh", "bias": True},
    "transposed-pair": {"transposed": True, "pair": True, "activation": "geglu"},
    "gpt-oss": {"interleaved": True, "transposed": True, "activation": "gpt_oss", "bias": True},
    "ungated": {"activation": "relu2", "bias": True},
    "clamp-after": {"activation": BOUNDED["clamp-after"]},
    "softcap-pair": {"activation": BOUNDED["softcap"], "pair": True, "bias": True},
}
MENU = {name: config.hopper for name, config in FORWARD.configs.items() if config.hopper}


def forced(hopper):
    return MoEConfig(*(replace(op.configs["hopper-16"], hopper=hopper) for op in (FORWARD, BACKWARD)))


def with_counts(counts, width=200, inner=136, **options):
    """A case in which each expert has exactly this many rows, and a few slots have none."""
    experts = torch.arange(-1, len(counts)).repeat_interleave(torch.tensor([4 + sum(counts) % 2, *counts]))
    case = make_case(len(experts) // 2, width, inner, len(counts), 2, **options)
    order = torch.randperm(len(experts), generator=torch.Generator().manual_seed(0))
    case.indices = experts[order].view(-1, 2).to(case.indices.device)
    return case


needs_hopper = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="not sm_90"),
]


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """No test here may pass on the Triton kernels instead."""
    names, run = [], launch.run

    def recording(plan, device, *arguments):
        names.extend(planned.source.path.stem for planned in plan(*arguments))
        run(plan, device, *arguments)

    monkeypatch.setattr(launch, "run", recording)
    yield names
    assert names
