"""`shard_batch`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from sparsemesh.core.groups import Group
from sparsemesh.hf.parallel.context.shard import IGNORED, ShardMask, without_waiting
from sparsemesh.hf.sparse.packing import restarts
from sparsemesh.ring.plan import SequencePlan

PLAN = "sequence_plan"
"""The keyword that carries the plan to each layer's attention, also when checkpointing runs the layer again."""
_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class _Count:
    """A divisor that stays on the GPU. FSDP2's mixed precision would round a bare tensor on its way into the model."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __rtruediv__(self, total: Tensor) -> Tensor:
        return total / self._value.to(total.device)

    def __float__(self) -> float:
        return float(self._value)


def shard_batch(batch: Mapping[str, Any], mesh: Group = None) -> dict[str, Any]:
    """This rank's shard of a batch, for a context-parallel model. Each rank passes the same batch.

    The loss is weighted so that its **mean** over the ranks is one device's loss, and so is the mean of the gradients.
    DDP and FSDP2 take that mean if their mesh includes these ranks. The model checks that the batches were the same.

    Args:
        batch: `input_ids` or `inputs_embeds` of `[batch, tokens]`, and as transformers takes them, any of `labels`,
            `shift_labels`, `num_items_in_batch`, `position_ids`, and an `attention_mask` for padding on the right.
            Documents are packed where the positions start anew, or by `cu_seq_lens_q`; those two are read on the
            host. Positions may be a vision-language model's `[3 or 4, batch, tokens]`. Entries that are not tensors
            pass through.
        mesh: A `DeviceMesh` with a dimension `cp`, or the group itself. Default: all ranks.

    Returns:
        The model's keyword arguments. The targets are in `shift_labels`; `labels` only asks for a loss.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must map keywords to tensors, got {type(batch).__name__}: pass {{'input_ids': ...}}")
    group = _context_of(mesh)
    rest = {name: given for name, given in batch.items() if given is not None}
    whole: dict[str, Any] = {
        name: rest.pop(name) for name in ("input_ids", "inputs_embeds", "position_ids") if name in rest
    }
    tokens = whole.get("input_ids", whole.get("inputs_embeds"))
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        raise ValueError("batch must have input_ids or inputs_embeds, as a tensor of [batch, tokens]")
    mask, labels, targets, items = (
        rest.pop(name, None) for name in ("attention_mask", "labels", "shift_labels", "num_items_in_batch")
    )
    bounds, *_ = [rest.pop(name, None) for name in _FOR_FLASH]
    if bounds is not None:
        rest.pop("seq_idx", None)  # Collators give it beside the bounds, and it says the same.
    if unknown := [name for name, given in rest.items() if isinstance(given, Tensor)]:
        raise ValueError(f"shard_batch does not know how to shard {', '.join(unknown)}: take it out of the batch")
    if targets is not None or labels is not None:
        whole["shift_labels"] = pad(labels[..., 1:], (0, 1), value=IGNORED) if targets is None else targets
    length = tokens.shape[1]
    for name, each in whole.items():
        if each.dim() < 2 or each.shape[_token_dim(name)] != length:
            raise ValueError(f"{name} must be [batch, {length}] like the tokens, got {list(each.shape)}")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]):
        raise ValueError(f"attention_mask must be a tensor of {list(tokens.shape[:2])}, as it may only hide padding")

    bounds = _documents(whole.get("position_ids"), mask) if bounds is None else bounds
    plan = SequencePlan(length, group=group, cu_seqlens=bounds)
    if min(plan.sizes) == 0:
        raise ValueError(f"batch has {plan.length} tokens for {len(plan.sizes)} ranks, and each needs one: pad it")
    places = without_waiting(plan.shard(torch.arange(length, device="cpu"), 0), tokens.device)
    own: dict[str, Any] = {name: x.index_select(_token_dim(name), places.to(x.device)) for name, x in whole.items()}
    if "position_ids" not in own:
        own["position_ids"] = (places if bounds is None else plan.positions.to(tokens.device))[None]
    if "shift_labels" in own:
        items = (whole["shift_labels"] != IGNORED).sum().clamp(min=1) if items is None else items
        is_far = isinstance(items, Tensor) and not items.is_cpu
        own["num_items_in_batch"] = _Count(items / len(plan.sizes)) if is_far else float(items) / len(plan.sizes)
        # A head that overlooked `shift_labels` would shift these within the shard. So it gets NaN, not a wrong loss.
        own["labels"] = torch.full_like(own["shift_labels"], IGNORED)
    return rest | own | {PLAN: plan, "attention_mask": ShardMask(whole, mask, places, plan)}


def _token_dim(name: str) -> int:
    """Positions with several axes are `[axes, batch, tokens]`."""
    return -1 if name == "position_ids" else 1


def _context_of(mesh: Group) -> Group:
    if not isinstance(mesh, DeviceMesh) or not mesh.mesh_dim_names:
        return mesh
    if "cp" not in mesh.mesh_dim_names:
        raise ValueError(
            f"mesh has no dimension named 'cp', only {mesh.mesh_dim_names}: "
            "without one each rank takes whole sequences, so call the model on the batch as it is"
        )
    return mesh["cp"]


def _documents(positions: Tensor | None, mask: Tensor | None) -> list[int] | None:
    """They start where they do in a patched model on one device. Padding starts none."""
    if positions is None:
        return None
    jumps = restarts(positions.cpu(), is_bare=mask is None)
    is_real = torch.ones_like(jumps) if mask is None else mask.cpu()[:, 1:] != 0
    starts = (jumps & is_real).any(0)
    if ((jumps != starts) & is_real).any():
        raise ValueError("position_ids packs each row differently: lay the rows end to end, as a batch of one")
    return [0, *(starts.nonzero()[:, 0] + 1).tolist(), positions.shape[-1]]
