"""Bad arguments, and what importing costs."""

import subprocess
import sys

import pytest
import torch

from sparsemesh import Activation, ForwardConfig, MoEConfig, Tile, fused_moe
from sparsemesh.core.backends import path_for

GOOD = {
    "x": torch.zeros(3, 8),
    "expert_indices": torch.zeros(3, 2, dtype=torch.int64),
    "expert_weights": torch.zeros(3, 2),
    "gate_up": torch.zeros(4, 12, 8),
    "down": torch.zeros(4, 8, 6),
}
HALF_MATRIX = torch.zeros(4, 6, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [[0.0] * 8] * 3}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.zeros(3, 8, dtype=torch.int32)}, TypeError, "x must be bfloat16"),
        ({"x": torch.zeros(3, 9)}, ValueError, r"x must be \[..., H\] with H = 8"),
        ({"x": torch.zeros(())}, ValueError, "x must be"),
        ({"expert_indices": torch.zeros(3, 2)}, TypeError, "expert_indices must be int32 or int64"),
        ({"expert_indices": torch.zeros(4, 2).long()}, ValueError, r"expert_indices .* leading sizes \[3\]"),
        ({"expert_weights": torch.zeros(3, 1)}, ValueError, r"expert_weights .* \[3, 2\]"),
        ({"expert_weights": torch.zeros(3, 2).half()}, TypeError, "expert_weights must be"),
        ({"expert_weights": None}, TypeError, "expert_weights must be a torch.Tensor"),
        ({"gate_up": torch.zeros(4, 8, 12)}, ValueError, r"gate_up must be \[E, 2I, H\] = \[4, 12, 8\].*mT"),
        ({"gate_up": torch.zeros(4, 12, 8).half()}, TypeError, "gate_up must be torch.float32 like x"),
        ({"gate_up": (HALF_MATRIX,)}, ValueError, "gate_up must be one tensor or a"),
        ({"gate_up": (HALF_MATRIX, None)}, TypeError, r"gate_up\[1\] must be a torch.Tensor"),
        ({"gate_up": (HALF_MATRIX, GOOD["gate_up"])}, ValueError, r"gate_up\[1\] must be \[E, I, H\]"),
        ({"gate_up": (HALF_MATRIX, HALF_MATRIX), "interleaved": True}, ValueError, "interleaved=True needs"),
        ({"gate_up": (HALF_MATRIX, HALF_MATRIX), "activation": "relu2"}, ValueError, "gate_up must be one"),
        ({"activation": "relu2"}, ValueError, r"gate_up must be \[E, I, H\]"),
        ({"down": torch.zeros(8, 6)}, ValueError, r"down must be \[E, H, I\]"),
        ({"down": torch.zeros(0, 8, 6)}, ValueError, "down must be .* no size zero"),
        ({"down": torch.zeros(4, 8, 6, device="meta")}, ValueError, "down is on meta, but must be with .* on cpu"),
        ({"gate_up_bias": torch.zeros(4, 6)}, ValueError, r"gate_up_bias must be \[E, 2I\]"),
        ({"down_bias": torch.zeros(8)}, ValueError, r"down_bias must be \[E, H\]"),
        ({"activation": "swish"}, ValueError, "activation must be one of swiglu"),
        ({"activation": torch.relu}, TypeError, "activation must be a name"),
        ({"interleaved": "yes"}, TypeError, "interleaved must be True or False"),
        ({"config": {"block_m": 64}}, TypeError, "config must be a sparsemesh.MoEConfig"),
    ],
)
def test_a_bad_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        fused_moe(**GOOD | changes)


@pytest.mark.parametrize(
    ("names", "size", "cure"),
    [(("x", "expert_indices", "expert_weights"), 2**29, "batch"), (("gate_up", "down"), 2**19, "layer")],
)
def test_too_many_slots_or_experts_are_refused_at_once(names, size, cure):
    huge = {name: GOOD[name][:1].expand(size + 1, *GOOD[name].shape[1:]) for name in names}
    with pytest.raises(ValueError, match=f"split the {cure}"):
        fused_moe(**GOOD | huge)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Activation("swiglu", limit=0), ValueError, "limit must be positive"),
        (lambda: Activation("swiglu", limit=float("nan")), ValueError, "limit must be positive"),
        (lambda: Activation("swiglu", limit="7"), TypeError, "limit must be a number"),
        (lambda: Activation("relu2", limit=7), ValueError, "limit needs a gated kind"),
        (lambda: Activation("swiglu", up_limit=7), ValueError, "up_limit needs the kind 'swiglu_softcap'"),
        (lambda: Activation("swiglu_softcap", limit=float("inf")), ValueError, "limit is a soft cap"),
        (lambda: Activation("swiglu_softcap", alpha=2), ValueError, "without soft caps"),
        (lambda: Activation("geglu", alpha=2), ValueError, "needs a SiLU kind"),
        (lambda: Tile(100, 64, 32), ValueError, "Tile.block_m must be one of"),
        (lambda: Tile(64, 64, 32, slices=4), ValueError, "use at most 2"),
        (lambda: Tile(128, 256, 64, warps=8, occupancy=2), ValueError, "does not fit in registers"),
        (lambda: Tile(64, 64, 32, persistent=None), TypeError, "Tile.persistent must be a bool"),
        (lambda: ForwardConfig(Tile(64, 64, 32), None), TypeError, "ForwardConfig.down must be a Tile"),
        (lambda: MoEConfig(Tile(64, 64, 32)), TypeError, "MoEConfig.forward must be a ForwardConfig"),
    ],
)
def test_bad_settings_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_interpreter_is_never_given_bfloat16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert path_for(torch.device("cpu"), torch.float16).kernels
    assert not path_for(torch.device("cpu"), torch.bfloat16).kernels


@pytest.mark.usefixtures("plain_cpu")
def test_the_package_needs_only_torch_and_starts_no_cuda_context():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "typer", "rich"]))
import sparsemesh, torch
sparsemesh.MoE(8, 4, 3, 2)(torch.ones(5, 8)).sum().backward()
assert not torch.cuda.is_initialized()
try:
    import sparsemesh.hf
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "pip install 'transformers>=" in result.stdout
