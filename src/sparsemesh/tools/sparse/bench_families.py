"""One attention layer of DeepSeek-V4, Qwen4 or MiniMax-M3 at its config's default sizes, in stock and in ours."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.notices import warn_once
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.bench.timing import Work
from sparsemesh.tools.sparse.bench_layer import STOCK, Layers, run_once, with_twin


class _Model(NamedTuple):
    family: str
    prefix: str
    """Of its classes' names."""
    config: str
    layer_type: str
    implementation: str
    """The better of those that stock has without a kernel from the hub."""
    tiny: dict[str, Any]


_HEADS = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
LAYER_MODELS = {
    "deepseek-v4": _Model(
        "deepseek_v4", "DeepseekV4", "DeepseekV4Config", "compressed_sparse_attention", "eager",
        _HEADS | {
            "q_lora_rank": 32, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 8,
            "index_n_heads": 16, "index_head_dim": 16, "index_topk": 4,
        },
    ),
    "qwen4": _Model(
        "qwen4", "Qwen4Text", "Qwen4TextConfig", "indexed_attention", "sdpa",
        _HEADS | {"indexer_head_dim": 16, "indexer_budget": 16, "rope_parameters": {"mrope_section": [4, 2, 2]}},
    ),
    "minimax-m3": _Model(
        "minimax_m3_vl", "MiniMaxM3VL", "MiniMaxM3VLTextConfig", "indexed_attention", "sdpa",
        _HEADS | {"rotary_dim": 8, "index_head_dim": 16, "index_block_size": 4, "index_topk_blocks": 4},
    ),
}  # fmt: skip


def without_too_new(names: list[str], are_asked_for: bool) -> list[str]:
    """The workloads, less these layers if transformers is too old for `patch` to take them."""
    if not (layers := [name for name in names if name.endswith(tuple(f"{each}-layer" for each in LAYER_MODELS))]):
        return names
    import transformers
    from packaging.version import Version

    from sparsemesh.hf.sparse.families import SINCE

    since = max(Version(SINCE[model.family]) for model in LAYER_MODELS.values())
    if Version(transformers.__version__).release >= since.release:
        return names
    cause = f"{', '.join(layers)} cannot run before transformers {since}: install that"
    if are_asked_for:
        raise ValueError(f"{cause}, or give another --workload")
    warn_once(cause)
    return [name for name in names if name not in layers]


def _v4_arguments(config: Any, rotary: Any, hidden: Tensor) -> tuple[dict[str, Any], Callable[[], Any], Any]:
    from transformers.masking_utils import create_sliding_window_causal_mask

    from sparsemesh.hf.sparse.padding import Padding
    from sparsemesh.hf.sparse.releases import SPARSE

    counts = torch.arange(hidden.shape[1] + 1, device=hidden.device)[None]
    angles = {kind: rotary(hidden, counts[:, :-1], kind) for kind in ("main", "compress")}

    def stock_masks() -> dict[str, Any]:
        return {
            "sliding_attention": create_sliding_window_causal_mask(config, hidden, None, None),
            "compression": counts,
        }

    ours = {"sliding_attention": Padding(), SPARSE: Padding(), "compression": counts}
    return {"position_embeddings": angles, "position_ids": counts[:, :-1]}, stock_masks, ours


def family_works(name: str, tokens: int, device: torch.device, *, backward: bool, tiny: bool) -> dict[str, Work]:
    """As `bench_layer.layer_works`."""
    from sparsemesh.hf.sparse.releases import stock_causal_mask

    model = LAYER_MODELS[name]
    home = vars(import_module(f"transformers.models.{model.family}.modeling_{model.family}"))
    config = home[model.config](num_hidden_layers=1, layer_types=[model.layer_type], **model.tiny if tiny else {})
    config._attn_implementation = model.implementation
    with device:
        stock, rotary = home[f"{model.prefix}Attention"](config, 0), home[f"{model.prefix}RotaryEmbedding"](config)
    for parameter in stock.parameters():  # The rotary frequencies stay in float32.
        parameter.data = parameter.data.bfloat16()
    layers: Layers = with_twin(
        stock, import_module(f"sparsemesh.hf.sparse.families.{model.family}").FAMILY, tokens, backward
    )
    if name == "deepseek-v4":
        shared, make_mask, our_mask = _v4_arguments(config, rotary, layers.hidden)
    else:
        positions = torch.arange(tokens, device=device)[None]
        shared = {
            "position_embeddings": rotary(layers.hidden, positions.expand(3, 1, -1) if name == "qwen4" else positions)
        }
        make_mask, our_mask = partial(stock_causal_mask, tokens, device), None
    stock_mask = cache(make_mask)
    return {
        STOCK: lambda: run_once(layers, layers.stock, attention_mask=stock_mask(), **shared),
        OURS: lambda: run_once(layers, layers.ours, attention_mask=our_mask, **shared),
    }
