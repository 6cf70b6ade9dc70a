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
    angles: tuple[Tensor, Tensor]
    upstream: Tensor | None
    """The output's gradient."""
    leaves: list[Tensor]
    """The input, and the weights outside the indexer."""


def make_layers(tokens: int, device: torch.device, backward: bool, tiny: bool) -> Layers:
    """Stock runs on SDPA, the better of the two implementations that it has."""
    require("hf")
    from transformers import DeepseekV32Config
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

    from sparsemesh.hf.sparse.families.deepseek_v32 import FAMILY
    from sparsemesh.hf.sparse.switching import switch

    config = DeepseekV32Config(num_hidden_layers=1, **(_TINY if tiny else {}))
    config._attn_implementation = "sdpa"
    generator = torch.Generator(device).manual_seed(0)
    with torch.device("meta"):
        stock = deepseek.DeepseekV32Attention(config, 0).bfloat16()
    for name, parameter in stock.to_empty(device=device).named_parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5, generator=generator)
        else:
            nn.init.constant_(parameter, float(name.endswith("weight")))
    ours = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    switch(ours, FAMILY)

    draw = partial(torch.randn, 1, tokens, config.hidden_size, generator=generator, device=device, dtype=torch.bfloat16)
    hidden, upstream = draw(requires_grad=backward), draw() if backward else None
    angles = deepseek.DeepseekV32RotaryEmbedding(config).to(device)(hidden, torch.arange(tokens, device=device)[None])
    leaves = [hidden, *(each for name, each in stock.named_parameters() if not name.startswith("indexer."))]
    return Layers(stock, ours, hidden, angles, upstream, leaves)


def layer_works(tokens: int, device: torch.device, *, backward: bool, tiny: bool = False) -> dict[str, Work]:
    """Calls named `STOCK` and `OURS`, which return the output. Stock's causal mask is made at its first call.

    With `backward`, a call also computes the gradients of the input and the weights, and drops them.
    """
    stock, ours, hidden, angles, upstream, leaves = make_layers(tokens, device, backward, tiny)
    from sparsemesh.hf.sparse.releases import stock_causal_mask

    causal_mask = cache(partial(stock_causal_mask, tokens, device))

    def run(layer: nn.Module, mask: Tensor | None) -> Tensor:
        with torch.set_grad_enabled(backward):
            out: Tensor = layer(hidden, angles, mask)[0]
        if backward:
            torch.autograd.grad(out, leaves, upstream)
        return out.detach()

    return {STOCK: lambda: run(stock, causal_mask()), OURS: lambda: run(ours, None)}
