"""vLLM's layers, imported without its server, so that few of its dependencies are needed."""

import os
import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from sparsemesh.tools.bench.imports import skip_init

_LAYERS = "model_executor.layers"
# The last keeps the activations' scales in float32, as the weights' are.
_SETTINGS = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_PLUGINS": "", "VLLM_USE_DEEP_GEMM_E8M0": "0"}


@cache
def fused_moe_package() -> Any:
    """A stand-in for vLLM's package of that name. Its `forced` is the config of the Triton kernels, or None."""
    os.environ.update(_SETTINGS | dict(os.environ))
    sys.modules.setdefault("vllm.env_override", ModuleType("vllm.env_override"))  # It patches torch's compiler.
    platforms: Any = import_module("vllm.platforms")
    platforms.builtin_platform_plugins = {"cuda": lambda: "vllm.platforms.cuda.CudaPlatform"}
    import_module("vllm._moe_C_stable_libtorch")  # If it does not load, vLLM's own import hides the reason.

    skip_init("vllm", "reasoning")
    vars(sys.modules["vllm.reasoning"]).setdefault("ReasoningParserManager", None)
    import_module(f"vllm.{_LAYERS}")
    skip_init("vllm", f"{_LAYERS}.fused_moe")
    package: Any = sys.modules[f"vllm.{_LAYERS}.fused_moe"]
    package.forced, package.get_config, package.RoutedExperts = None, lambda: package.forced, torch.nn.Module
    return package


def layers(name: str) -> Any:
    """A module under `vllm.model_executor.layers`."""
    fused_moe_package()
    return import_module(f"vllm.{_LAYERS}.{name}")
