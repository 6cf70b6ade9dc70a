"""Multi-head latent attention with `kv_b_proj` absorbed: its key half acts on the queries, its value half after."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsemesh.hf.experts.adapters import unwrapped
from sparsemesh.hf.sparse.absorbing import check_absorbable, matrix_of
from sparsemesh.hf.sparse.by_head import by_head
from sparsemesh.hf.sparse.cache import add_latent, check_index_format, layer_of, mark_padding
from sparsemesh.hf.sparse.documents import Documents
from sparsemesh.hf.sparse.lesson import Attended, lesson_in
from sparsemesh.hf.sparse.padding import Layout, Padding
from sparsemesh.hf.sparse.releases import cache_in
from sparsemesh.hf.sparse.rotary import Angles, rotate
from sparsemesh.hf.sparse.wrappers import summing_gradients
from sparsemesh.sparse.api import sparse_attention

QUERIES_AT_ONCE = 8192
"""Absorbed queries and outputs are several times wider than plain ones: 36 GB at 128k tokens of DeepSeek-V3.2."""


class Queries(NamedTuple):
    """What a layer makes of its input, besides the latent."""

    q: Tensor
    """`[batch, t, heads, qk_head_dim]`, not yet rotated. Under tensor parallelism these are this rank's heads."""
    for_indexer: Tensor
    gate: Tensor | None = None
    """`[batch, t, heads, v_head_dim or 1]`. Its sigmoid scales the output."""


class Latents(NamedTuple):
    """All the rows that a layer can attend to."""

    rows: Tensor
    layer: Any = None
    """The layer of the KV cache that has room for the indexer."""
    seen: int | Tensor = 0
    """The tokens that it held before this call."""


class LatentAttention(nn.Module):
    """DeepSeek-V3.2's layer. A family puts this before its own class, and overrides the steps in which it differs."""

    interleaved = True
    """Whether the rotary pairs are neighbours, and not half a row apart."""
    hands_on = False
    """Whether the selection is returned too, for the layers that have no indexer."""

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Angles | None = None, attention_mask: Any = None,
        *, prev_topk_indices: Tensor | None = None, **named: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """The output, no attention weights, and perhaps the selection."""
        layout, angles = check_call(self, attention_mask), position_embeddings if self.qk_rope_head_dim else None
        check_absorbable(self.kv_b_proj, is_running=True)  # Adapters are often added after patching.
        q, for_indexer, gate = self.queries(hidden_states, named)
        latents = self.latents(hidden_states, q, angles, layout, named)
        to_choose = hidden_states, for_indexer, angles, layout, latents.layer, latents.seen
        chosen, teach, student = prev_topk_indices, None, []
        if self.indexer is not None and (lesson := lesson_in(named, layout, q.shape[2] == self.num_heads)):
            chosen, index = self.indexer(*to_choose, True)
            teach, student = partial(lesson.teach, index), lesson.by_query(index)
        elif self.indexer is not None:
            chosen = self.indexer(*to_choose)
        if chosen is None:
            raise ValueError(
                f'layer {self.layer_idx} is "shared", but the layer before it selects nothing: fix config.indexer_types'
            )
        matrices = matrix_of(self.kv_b_proj, q, self.kv_lora_rank).unflatten(0, (q.shape[2], -1))
        attend = partial(_absorbed, self, matrices, latents.rows, teach)
        out = self.output(in_chunks(attend, *self.split_queries(q, angles), chosen, *student), gate)
        return (out, None, chosen) if self.hands_on else (out, None)

    def queries(self: Any, hidden: Tensor, named: Mapping[str, Any]) -> Queries:
        """From the layer's input and keywords."""
        q_latent = self.q_a_layernorm(self.q_a_proj(hidden))
        return Queries(self.q_b_proj(q_latent).unflatten(2, (-1, self.qk_head_dim)), q_latent)

    def split_queries(self: Any, q: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor]:
        """The part that `kv_b_proj` meets, and the rotated one."""
        q, rope = q.split((self.qk_nope_head_dim, self.qk_rope_head_dim), 3)
        return q, rope if angles is None else rotate(rope, angles, interleaved=self.interleaved)

    def normalized(self: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """The two parts of what `kv_a_proj_with_mqa` gives."""
        return self.kv_a_layernorm(latent), rope

    def new_latents(self: Any, hidden: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor]:
        """`[batch, t, kv_lora_rank]`, and the rotated part of the keys."""
        compressed = self.kv_a_proj_with_mqa(hidden)
        latent, rope = self.normalized(*compressed.split((self.kv_lora_rank, self.qk_rope_head_dim), 2))
        if angles is not None:
            rope = rotate(rope[:, :, None], angles, interleaved=self.interleaved)[:, :, 0]
        # Autocast leaves a norm in float32, and a KV cache in float32 would be cast whole at every step.
        return latent.to(compressed.dtype), rope.to(compressed.dtype)

    def latents(
        self: Any, hidden: Tensor, q: Tensor, angles: Angles | None, layout: Layout, named: Mapping[str, Any]
    ) -> Latents:
        """The new ones, after those of the KV cache."""
        latent, rope = self.new_latents(hidden, angles)
        if q.shape[2] < self.num_heads:  # transformers sees to the rotary part itself.
            latent = summing_gradients(latent, unwrapped(self.kv_b_proj))
        held: Latents = self.cached(torch.cat((latent, rope), 2), layout, cache_in(named))
        return held._replace(rows=held.rows.to(q.dtype))

    def cached(self: Any, rows: Tensor, layout: Layout, cache: Any) -> Latents:
        """Add `rows [batch, t, width]` to the KV cache, if there is one."""
        if isinstance(layout, Documents):
            return Latents(layout.gathered(rows))
        if cache is None:
            return Latents(rows)
        spare = 0 if self.indexer is None else self.indexer.spare
        layer = layer_of(cache, self.layer_idx, rows.shape[2], spare)
        if self.indexer is not None:
            check_index_format(layer, self.indexer.in_fp8)
        seen = layer.get_seq_length() + 0  # A static layer returns its own counter, which it is about to advance.
        rows = add_latent(layer, mark_padding(cache, layer, rows, layout.real), spare)
        layout.record(cache)
        return Latents(rows, layer, seen)

    def output(self: Any, out: Tensor, gate: Tensor | None) -> Tensor:
        """From the heads' `[batch, t, heads, v_head_dim]`."""
        projected: Tensor = self.o_proj((out if gate is None else out * gate.sigmoid()).flatten(2))
        return projected


def _absorbed(
    module: Any, matrices: Tensor, latents: Tensor, teach: Callable[..., Tensor] | None,
    q: Tensor, q_rope: Tensor, chosen: Tensor, *student: Tensor,
) -> Tensor:  # fmt: skip
    to_keys, to_values = matrices.split((module.qk_nope_head_dim, module.v_head_dim), 1)
    q = by_head(q, to_keys, q_rope)
    mixed, lse = sparse_attention(
        q, latents, chosen, value_dim=module.kv_lora_rank, scale=module.scaling, return_lse=True
    )
    sinks: Any = getattr(module, "sinks", None)
    sinks = sinks.to_local() if hasattr(sinks, "to_local") else sinks
    out = with_sinks(by_head(mixed, to_values.mT), lse, sinks)
    return out if teach is None else teach(Attended(q, latents, whole_lse(lse, sinks), module.scaling), out, *student)


def whole_lse(lse: Tensor, sinks: Tensor | None) -> Tensor:
    """The log-sum-exp with the sinks, and without a graph."""
    return lse.detach() if sinks is None else lse.detach().logaddexp(sinks.detach())


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more logit for each head, with no value. So it only takes its part of the probability away."""
    return out if sinks is None else out * (lse - sinks).sigmoid().to(out.dtype)[..., None]


def in_chunks(attend: Callable[..., Tensor], *by_query: Tensor) -> Tensor:
    """`attend` of tensors `[batch, t, ...]`, for a bounded number of queries at a time."""
    batch, queries = by_query[0].shape[:2]
    size = max(1, QUERIES_AT_ONCE // max(1, batch))
    if queries <= size:
        return attend(*by_query)
    return torch.cat([attend(*part) for part in zip(*(each.split(size, 1) for each in by_query), strict=True)], 1)


def check_call(module: Any, mask: Any) -> Layout:
    """What an attention layer was given for a mask, if it can honour that and its own settings."""
    if not (mask is None or isinstance(mask, (Padding, Documents))):
        raise ValueError("a patched layer cannot apply a mask tensor: call the model itself, not its forward or layers")
    if module.training and module.attention_dropout:
        raise ValueError(
            f"attention_dropout is {module.attention_dropout}, and sparse attention has none: "
            "load the model with attention_dropout=0.0"
        )
    return Padding() if mask is None else mask
