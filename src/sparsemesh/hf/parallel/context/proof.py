"""`verify_context`: showing that a model which is not on our list is right under context parallelism."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, PreTrainedModel

from sparsemesh.core.groups import check_mesh, meeting_place, process_group
from sparsemesh.hf.parallel.context.batch import shard_batch
from sparsemesh.hf.parallel.context.hooks import is_context_parallel, parallelize_context
from sparsemesh.hf.parallel.context.models import admit, check_settings
from sparsemesh.hf.parallel.context.shard import IGNORED
from sparsemesh.hf.parallel.router_loss import has_router_loss

_TOLERANCE = 1e-3
"""Rounding in float32 gives about 1e-6, and the wrong families of transformers give more than 0.1."""
_MOST_PARAMETERS = 200_000_000

Batch = dict[str, Tensor]


def verify_context(miniature: PreTrainedModel, mesh: DeviceMesh, *, tokens: int = 64) -> float:
    """Test a model class under context parallelism, so that `parallelize` accepts it. All `cp` ranks call this.

    Copies of the miniature, with random float32 weights, take a training step on one device and across `cp`: on a
    plain batch, a padded one and a packed one. If the loss and every gradient agree, then in this process `parallelize`
    accepts models of this class that are made of the same classes of module.

    It can only test what the miniature does. So give it the real model's switches and each of its kinds of layer, and
    make every window, chunk and other threshold on the length shorter than `tokens`.

    Args:
        miniature: A small model of the real one's class, without dropout, on any device but meta. It is left as it was.
        mesh: With a dimension named "cp" of two ranks or more.
        tokens: The length of the test's sequences.

    Returns:
        The largest relative error of the loss or of a gradient.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The model is wrong across `cp`, which gives the error; or it has a feature that rules `cp` out.
    """
    group = _check_arguments(miniature, mesh, tokens)
    check_settings(miniature)
    device, worst = meeting_place(group), 0.0
    whole = _randomized(miniature, device)
    sharded = copy.deepcopy(whole)
    parallelize_context(sharded, group)
    extra = {"use_cache": False} | ({"output_router_logits": True} if has_router_loss(whole) else {})
    for kind, batch, alike in _batches(min(whole.get_input_embeddings().weight.shape), tokens, device):
        expected = _step(whole, alike | extra)
        error, name = _largest_error(_step(whole, alike | extra), expected, group)
        if not error <= _TOLERANCE:
            raise ValueError(
                f"two steps of the miniature on one device differ by {error:.2g} in {name}, so nothing can be "
                "compared with it: set its dropout and its routers' noise to 0"
            )
        found = _step(sharded, shard_batch(batch | extra, group))
        for each in found.values():
            dist.all_reduce(each.div_(group.size()), group=group)
        error, name = _largest_error(found, expected, group)
        if not error <= _TOLERANCE:
            raise ValueError(
                f"{type(miniature).__name__} is wrong under context parallelism: on a {kind} batch, {name} has a "
                f"relative error of {error:.2g}, where {_TOLERANCE:g} is allowed. Its tokens must meet only in "
                "attention, and take their positions from position_ids; otherwise leave `cp` out of the mesh"
            )
        worst = max(worst, error)
    admit(miniature)
    return worst


def _check_arguments(miniature: PreTrainedModel, mesh: DeviceMesh, tokens: int) -> dist.ProcessGroup:
    check_mesh(mesh)
    if not isinstance(miniature, PreTrainedModel):
        raise TypeError(f"miniature must be a transformers model, got {type(miniature).__name__}; give it unwrapped")
    if "cp" not in (mesh.mesh_dim_names or ()) or mesh["cp"].size() < 2:
        raise ValueError("mesh needs a dimension named 'cp' of two ranks or more, as on one rank nothing is sharded")
    if not isinstance(tokens, int) or tokens < 4 * mesh["cp"].size():
        raise ValueError(f"tokens must be at least {4 * mesh['cp'].size()}, four for each rank of 'cp'; got {tokens!r}")
    weights = list(miniature.parameters())
    if is_context_parallel(miniature) or any(each.is_meta or isinstance(each, DTensor) for each in weights):
        raise ValueError("miniature is parallelized, sharded or on the meta device; build a new one on the CPU")
    if (count := sum(each.numel() for each in weights)) > _MOST_PARAMETERS:
        raise ValueError(
            f"miniature has {count:,} parameters, and is copied twice in float32; "
            f"build one of at most {_MOST_PARAMETERS:,}, from a config with fewer and narrower layers"
        )
    return process_group(mesh["cp"])


@torch.no_grad()
def _randomized(miniature: PreTrainedModel, device: torch.device) -> Any:
    """A copy with the same weights on every rank, in which no branch is too faint for its faults to show."""
    model: Any = copy.deepcopy(miniature)
    model.to(device, torch.float32).train().requires_grad_().set_attn_implementation("eager")
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator, device="cpu")
        weight.copy_(noise * weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.5 + 0.1 * noise)
    return model


def _batches(vocabulary: int, length: int, device: torch.device) -> Iterator[tuple[str, Batch, Batch]]:
    """Each kind of batch, and what one device is given for it. Packed documents must act as they do in a row each."""
    ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    sizes = [length // 4, length - length // 4 - 2, 2]
    positions = torch.cat([torch.arange(size, device=device) for size in sizes])[None]
    labels = pad_sequence(list(ids[0].split(sizes)), batch_first=True, padding_value=IGNORED)
    plain = {"input_ids": ids, "labels": ids}
    packed = {"input_ids": ids[:1], "labels": ids[:1].masked_fill(positions == 0, IGNORED), "position_ids": positions}
    apart = {"input_ids": labels.clamp(min=0), "labels": labels, "attention_mask": (labels != IGNORED).long()}
    yield "plain", plain, plain
    yield "packed", packed, apart
    labels = ids.clone()
    labels[1, length // 3 :] = IGNORED
    padded = {"input_ids": ids, "labels": labels, "attention_mask": (labels != IGNORED).long()}
    yield "padded", padded, padded


def _step(model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
    has_head = isinstance(model, GenerationMixin)
    model.zero_grad()
    with torch.enable_grad():
        if has_head:
            output = model(**batch)
            losses = {"the loss": output.loss, "the load-balancing loss": getattr(output, "aux_loss", None)}
        else:
            losses = {"the loss": _loss_without_a_head(model, batch)}
        losses["the loss"].backward()
    gradients = {
        f"the gradient of {name}": torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
        for name, weight in model.named_parameters()
    }
    return {name: loss.detach().clone() for name, loss in losses.items() if isinstance(loss, Tensor)} | gradients


def _loss_without_a_head(decoder: Any, batch: dict[str, Any]) -> Tensor:
    """The hidden states serve as logits."""
    inputs = dict(batch)
    labels = inputs.pop("labels")
    targets = inputs.pop("shift_labels", pad(labels[:, 1:], (0, 1), value=IGNORED))
    count = float(inputs.pop("num_items_in_batch", (targets != IGNORED).sum()))
    return cross_entropy(decoder(**inputs).last_hidden_state.mT, targets, reduction="sum") / count


def _largest_error(
    found: dict[str, Tensor], expected: dict[str, Tensor], group: dist.ProcessGroup
) -> tuple[float, str]:
    """The same on every rank, so that all raise or none. A gradient that should be zero is held to the others' size."""
    sizes = torch.stack([each.norm() for each in expected.values()])
    errors = torch.stack([(found[name] - each).norm() for name, each in expected.items()])
    errors = (errors / (sizes + 1e-3 * sizes.max())).nan_to_num(torch.inf, torch.inf)
    dist.all_reduce(errors, dist.ReduceOp.MAX, group=group)
    return float(errors.max()), list(expected)[int(errors.argmax())]
