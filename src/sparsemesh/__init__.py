"""PyTorch GPU kernels for sparse, long-context language models."""

from sparsemesh.moe.activation import Activation
from sparsemesh.moe.api import fused_moe
from sparsemesh.moe.configs import BackwardConfig, ForwardConfig, HopperConfig, MoEConfig, Tile
from sparsemesh.moe.layer import MoE

__version__ = "0.1.0"

__all__ = ["Activation", "BackwardConfig", "ForwardConfig", "HopperConfig", "MoE", "MoEConfig", "Tile", "fused_moe"]
