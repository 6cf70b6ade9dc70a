"""The faults that the gate plants in a layer of quantized matrices."""

from dataclasses import replace

import torch

from sparsemesh.moe import reference
from sparsemesh.moe.quantized.activations import BLOCK
from sparsemesh.moe.quantized.weight import QuantizedWeight
from sparsemesh.tools.check.findings import INACCURATE, Tensors
from sparsemesh.tools.check.repeats import RedArm, Run
from sparsemesh.tools.moe.cases import Case
from sparsemesh.tools.moe.probe import ROUNDED_OTHERWISE


def _with_copy(case: Case, name: str) -> tuple[Case, QuantizedWeight]:
    """The case with a matrix of its own, and a view of that matrix's last expert that has tokens."""
    old, last = case.quantized[name], int(case.indices.max())
    new = QuantizedWeight(old.data.clone(), old.scales.clone(), old.format, old.shape)
    return replace(case, quantized=case.quantized | {name: new}), new[last : last + 1]


def _misplace_a_scale(run: Run, case: Case, repeat: int) -> Tensors:
    spoiled, expert = _with_copy(case, "down")
    expert.scales[..., -1] = expert.scales[..., -2]
    return run(spoiled)


def _swap_nibbles_in_backward(run: Run, case: Case, repeat: int) -> Tensors:
    spoiled, expert = _with_copy(case, "gate_up")
    pairs = expert.data.view(torch.uint8)[..., -1]
    pairs.copy_(pairs << 4 | pairs >> 4)
    return run(case) | {"x": run(spoiled)["x"]}


FORMAT_RED_ARMS = (
    RedArm("one expert's last, short blocks take their neighbours' scales", f"{INACCURATE}: out", _misplace_a_scale),
    RedArm("backward swaps the two codes of one expert's last bytes", f"{INACCURATE}: x", _swap_nibbles_in_backward),
)
"""For a 4-bit format whose block does not divide the sizes."""


def _double_a_scale(run: Run, case: Case, repeat: int) -> Tensors:
    x = case.tensors["x"].clone()
    x[:, (x.shape[1] - 1) // BLOCK * BLOCK :] *= 2
    return run(replace(case, tensors=case.tensors | {"x": x}))


def _round_nothing(run: Run, case: Case, repeat: int) -> Tensors:
    """In plain PyTorch, since the FP8 configs may not fit without FP8."""
    return run(case) | {"out": replace(case, options=case.options | {"fp8": False}).run(reference.fused_moe)["out"]}


FP8_RED_ARMS = (
    RedArm("in FP8, the tokens' last, short blocks have twice their scales", f"{INACCURATE}: out", _double_a_scale),
    RedArm("fp8=True rounds no activation", f"{ROUNDED_OTHERWISE}: out", _round_nothing),
)
