"""Our subclasses of each model's attention and indexer. A patched module keeps its state and changes its class."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm5_next import modeling_glm5_next as glm5
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from sparsemesh.hf.sparse.attention import attend, check_absorbable
from sparsemesh.hf.sparse.indexer import choose_pools, choose_tokens
from sparsemesh.hf.sparse.releases import cache_in
from sparsemesh.hf.sparse.rotary import Angles

DECODERS = (deepseek.DeepseekV32Model, glm.GlmMoeDsaModel, glm5.Glm5NextTextModel)


class _TokenIndexer(nn.Module):
    spare = 0

    @torch.no_grad()
    def forward(self, *arguments: Any, **named: Any) -> Any:
        return choose_tokens(self, *arguments, **named)


class SparseDeepseekV32Indexer(_TokenIndexer, deepseek.DeepseekV32Indexer):
    """Its rotary pairs are half a row apart, unlike those of its attention."""

    interleaved = False


class SparseGlmMoeDsaIndexer(_TokenIndexer, glm.GlmMoeDsaIndexer):
    """Its rotary pairs are neighbours."""

    interleaved = True


class SparseGlm5NextIndexer(glm5.Glm5NextTextIndexer):
    """It chooses pools, and has no rotary part."""

    @property
    def spare(self) -> int:
        """The columns that each cached token lends to the pooled keys."""
        return -(-self.head_dim // int(self.index_kpool))

    @torch.no_grad()
    def forward(self, hidden: Tensor, q_latent: Tensor, angles: None, *rest: Any) -> Tensor:
        """The rows of the KV cache that each query attends to."""
        return choose_pools(self, hidden, q_latent, *rest)


class SparseDeepseekV32Attention(deepseek.DeepseekV32Attention):
    """Every layer selects for itself."""

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, attention_mask: Any, **named: Any
    ) -> tuple[Tensor, None]:
        """The output, and no attention weights."""
        return attend(self, hidden_states, position_embeddings, attention_mask, cache_in(named), None)[0], None


class _SharingAttention(nn.Module):
    def forward(
        self, hidden_states: Tensor, *, position_embeddings: Angles | None = None, attention_mask: Any = None,
        prev_topk_indices: Tensor | None = None, **named: Any,
    ) -> tuple[Tensor, None, Tensor]:  # fmt: skip
        out, chosen = attend(
            self, hidden_states, position_embeddings, attention_mask, cache_in(named), prev_topk_indices
        )
        return out, None, chosen


class SparseGlmMoeDsaAttention(_SharingAttention, glm.GlmMoeDsaAttention):
    """It hands its selection to the next layer."""


class SparseGlm5NextAttention(_SharingAttention, glm5.Glm5NextTextAttention):
    """It hands its selection to the next layer, and is given no angles."""


_OURS: dict[type[nn.Module], type[nn.Module]] = {
    deepseek.DeepseekV32Attention: SparseDeepseekV32Attention,
    deepseek.DeepseekV32Indexer: SparseDeepseekV32Indexer,
    glm.GlmMoeDsaAttention: SparseGlmMoeDsaAttention,
    glm.GlmMoeDsaIndexer: SparseGlmMoeDsaIndexer,
    glm5.Glm5NextTextAttention: SparseGlm5NextAttention,
    glm5.Glm5NextTextIndexer: SparseGlm5NextIndexer,
}


def switch(root: nn.Module) -> None:
    """Switch all the attention layers and indexers in `root`, or raise and switch none."""
    stock, ours = tuple(_OURS), tuple(_OURS.values())
    found = {
        name: each for name, each in root.named_modules() if isinstance(each, stock) and not isinstance(each, ours)
    }
    for name, module in found.items():
        if type(module) not in _OURS or ("forward" in vars(module) and not hasattr(module, "_old_forward")):
            raise ValueError(
                f"{name} is a customised {type(module).__name__}, whose changes would be lost: "
                "patch the model before wrapping or sharding it"
            )
        if hasattr(module, "kv_b_proj"):
            check_absorbable(module.kv_b_proj)
    for module in found.values():
        module.__class__ = _OURS[type(module)]
        if hasattr(module, "_old_forward"):  # accelerate's device_map keeps the method that it wrapped.
            vars(module)["_old_forward"] = MethodType(type(module).forward, module)
