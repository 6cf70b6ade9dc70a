"""One DeepSeek-V3.2 attention layer, as transformers runs it and as we do."""

import copy
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsemesh.core.extras import require
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.bench.timing import Work

STOCK = "stock"
_TINY: dict[str, Any] = {
    "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32,
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16,
    "index_n_heads": 16, "index_head_dim": 32, "index_topk": 16,
}  # fmt: skip


class Layers(NamedTuple):
    """Two layers with the same weights, and one bfloat16 sequence for them."""

    stock: nn.Module
    ours: nn.Module
    hidden: Tensor
    angles: tuple[Tensor, ...]
    upstream: Tensor | None
    """The output's gradient."""
    leaves: list[Tensor]
    """The input, and the weights outside the indexer."""


def with_twin(stock: Any, family: Any, tokens: int, backward: bool, sets_norms: bool = False) -> Layers:
    """Give a bfloat16 layer random weights, a switched twin, and an input. The angles are left to the caller."""
    from sparsemesh.hf.sparse.switching import switch

    device = next(stock.parameters()).device
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in stock.named_parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5, generator=generator)
        elif sets_norms:
            nn.init.constant_(parameter, float(name.endswith("weight")))
        elif not name.endswith("weight"):
            nn.init.zeros_(parameter)
    ours = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    switch(ours, family)
    sizes = 1, tokens, stock.config.hidden_size
    draw = partial(torch.randn, sizes, generator=generator, device=device, dtype=torch.bfloat16)
    hidden, upstream = draw(requires_grad=backward), draw() if backward else None
    leaves = [hidden, *(each for name, each in stock.named_parameters() if "indexer." not in name)]
    return Layers(stock, ours, hidden, (), upstream, leaves)


def make_layers(tokens: int, device: torch.device, backward: bool, tiny: bool) -> Layers:
    """Stock runs on SDPA, the better of the two implementations that it has."""
    require("hf")
    from transformers import DeepseekV32Config
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

    from sparsemesh.hf.sparse.families.deepseek_v32 import FAMILY

    config = DeepseekV32Config(num_hidden_layers=1, **(_TINY if tiny else {}))
    config._attn_implementation = "sdpa"
    with torch.device("meta"):
        stock = deepseek.DeepseekV32Attention(config, 0).bfloat16()
    layers = with_twin(stock.to_empty(device=device), FAMILY, tokens, backward, sets_norms=True)
    rotary = deepseek.DeepseekV32RotaryEmbedding(config).to(device)
    return layers._replace(angles=rotary(layers.hidden, torch.arange(tokens, device=device)[None]))


def run_once(layers: Layers, layer: nn.Module, **arguments: Any) -> Tensor:
    """The output of one of the two. If there is a gradient for it, backward runs too, and its results are dropped."""
    with torch.set_grad_enabled(layers.upstream is not None):
        out: Tensor = layer(layers.hidden, **arguments)[0]
    if layers.upstream is not None:
        torch.autograd.grad(out, layers.leaves, layers.upstream)
    return out.detach()


def layer_works(tokens: int, device: torch.device, *, backward: bool, tiny: bool) -> dict[str, Work]:
    """Calls named `STOCK` and `OURS`, which return the output. Stock's causal mask is made at its first call."""
    layers = make_layers(tokens, device, backward, tiny)
    from sparsemesh.hf.sparse.releases import stock_causal_mask

    mask, run = cache(partial(stock_causal_mask, tokens, device)), partial(run_once, position_embeddings=layers.angles)
    return {
        STOCK: lambda: run(layers, layers.stock, attention_mask=mask()),
        OURS: lambda: run(layers, layers.ours, attention_mask=None),
    }
