"""`shard_batch`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from sparsemesh.groups import Group
from sparsemesh.ring.plan import SequencePlan

PLAN = "sequence_plan"
"""The keyword that carries the plan to each layer's attention, also when checkpointing runs the layer again."""
IGNORED = -100
_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def shard_batch(batch: Mapping[str, Any], mesh: Group = None) -> dict[str, Any]:
    """This rank's share of a batch, to call a model with whose context is split. Each rank passes the same batch.

    The loss is weighted so that its **mean** over the ranks is one device's loss, and so is the mean of the gradients.
    DDP and FSDP2 take that mean if their mesh includes these ranks.

    Args:
        batch: `input_ids` or `inputs_embeds` of `[batch, tokens]`, and as transformers takes them, any of `labels`,
            `shift_labels`, `num_items_in_batch` and `position_ids`. Documents are packed where the positions start
            anew, or by `cu_seq_lens_q`. Entries that are not tensors pass through.
        mesh: A `DeviceMesh` with a dimension `cp`, or the group itself. Default: all ranks.

    Returns:
        The model's keyword arguments. The targets are in `shift_labels`; `labels` only asks for a loss.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must map keywords to tensors, got {type(batch).__name__}: pass {{'input_ids': ...}}")
    rest = {name: given for name, given in batch.items() if given is not None}
    whole: dict[str, Any] = {
        name: rest.pop(name) for name in ("input_ids", "inputs_embeds", "position_ids") if name in rest
    }
    tokens = whole.get("input_ids", whole.get("inputs_embeds"))
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        raise ValueError("batch must have input_ids or inputs_embeds, as a tensor of [batch, tokens]")
    check_mask(rest.pop("attention_mask", None))
    labels, targets, items = (rest.pop(name, None) for name in ("labels", "shift_labels", "num_items_in_batch"))
    bounds, *_ = [rest.pop(name, None) for name in _FOR_FLASH]
    if unknown := [name for name, given in rest.items() if isinstance(given, Tensor)]:
        raise ValueError(f"shard_batch does not know how to split {', '.join(unknown)}: take it out of the batch")
    if targets is not None or labels is not None:
        whole["shift_labels"] = pad(labels[..., 1:], (0, 1), value=IGNORED) if targets is None else targets

    group = mesh["cp"] if isinstance(mesh, DeviceMesh) and "cp" in (mesh.mesh_dim_names or ()) else mesh
    bounds = _documents(whole.get("position_ids")) if bounds is None else bounds
    plan = SequencePlan(tokens.shape[1], group=group, cu_seqlens=bounds)
    if min(plan.sizes) == 0:
        raise ValueError(f"batch has {plan.length} tokens for {len(plan.sizes)} ranks, and each needs one: pad it")
    for name, each in whole.items():
        if each.dim() < 2 or each.shape[1] != plan.length:
            raise ValueError(f"{name} must be [batch, {plan.length}] like the tokens, got {list(each.shape)}")
    own: dict[str, Any] = {name: plan.shard(each, 1) for name, each in whole.items()}
    if "position_ids" not in own:
        own["position_ids"] = plan.positions.to(tokens.device)[None]
    if "shift_labels" in own:
        items = (whole["shift_labels"] != IGNORED).sum() if items is None else items
        # Not a tensor, which FSDP2's mixed precision would round.
        own["num_items_in_batch"] = float(items) / len(plan.sizes)
        # A head that overlooked `shift_labels` would shift these within the shard. So it gets NaN, not a wrong loss.
        own["labels"] = torch.full_like(own["shift_labels"], IGNORED)
    return rest | own | {PLAN: plan}


def check_mask(mask: object) -> None:
    """Only a mask that hides nothing can be honoured."""
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2 and (mask == 1).all()):
        raise ValueError(
            "attention_mask hides tokens, which a split context cannot honour: pack the documents, "
            f"or pad on the right with labels of {IGNORED} and leave the mask out"
        )


def _documents(positions: Tensor | None) -> list[int] | None:
    """As in transformers, one starts wherever a position is not the one before it plus one."""
    if positions is None or positions.dim() != 2:
        return None
    starts = positions.cpu().diff() != 1
    if not (starts == starts[0]).all():
        raise ValueError("position_ids packs each row differently: lay the rows end to end, as a batch of one")
    return [0, *(starts[0].nonzero()[:, 0] + 1).tolist(), positions.shape[1]]
