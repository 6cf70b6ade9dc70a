"""A model's steps on one device and across `cp`, for the sweep on gloo and for ranks on a GPU."""

import re

import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.nn.utils.rnn import pad_sequence

from sparsemesh.hf import shard_batch

IS_OLD = Version(transformers.__version__) < Version("5.27")
DOCUMENTS, TOLERANCE = (4, 17, 9), 2e-4


def batches(model):
    """Each kind of batch, and what one device is given for it. The padded one has a full row too.

    Packed documents must act as they do in a row each. That is what flash attention gives, and also eager attention in
    all but a few families of transformers 5.17, which let one document see the last.
    """
    ids = torch.randint(3, 48, (2, sum(DOCUMENTS)), generator=torch.Generator().manual_seed(1))
    positions = torch.cat([torch.arange(size) for size in DOCUMENTS])[None]
    packed = {"input_ids": ids[:1], "labels": ids[:1].masked_fill(positions == 0, -100), "position_ids": positions}
    plain, padded = {"input_ids": ids, "labels": ids}, _padded([ids[0], ids[1, :11]])
    kinds = {"packed": (packed, _padded(ids[0].split(DOCUMENTS))), "padded": (padded, padded)}
    if not hasattr(model.base_model, "get_rope_index"):
        return kinds
    # Time, height and width go back and forth, as in an image. The packed batch has the text's positions before them.
    axes = torch.stack([positions // 4, positions // 2 % 3, positions % 2])
    rows = pad_sequence(axes[:, 0].T.split(DOCUMENTS), batch_first=True).permute(2, 0, 1)
    with_axes = (
        packed | {"position_ids": torch.cat([positions[None], axes])},
        kinds["packed"][1] | {"position_ids": rows},
    )
    whole = plain | {"position_ids": axes.expand(3, 2, -1) + 1}  # Where all three return to 0, a document starts.
    kinds |= {"packed": with_axes, "multi-axis": [whole] * 2}
    if model.config.model_type in ("qwen3_vl_moe", "hy_v4_vl"):
        kinds["packed by three axes"] = packed | {"position_ids": axes}, with_axes[1]
    return kinds


def _padded(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100), "attention_mask": (ids != 0).long()}


def for_training(model):
    """Training mode, where a model may drop tokens, but with nothing random, and a router's loss that counts."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and re.search("^p$|dropout|jitter", name):
                setattr(module, name, 0.0)
            elif name.endswith("aux_loss_coef"):
                setattr(module, name, 1.0)
    return model.train(model.config.model_type != "phimoe")  # Its router always samples in training.


def step(model, batch):
    # Under transformers 5.17, these raise if they are asked for their routers' logits.
    is_broken = IS_OLD and model.config.model_type.startswith(("dbrx", "granitemoe"))
    config = model.config.get_text_config()
    routers = {"output_router_logits": True} if hasattr(config, "output_router_logits") and not is_broken else {}
    model.zero_grad()
    (loss := model(**batch, **routers, use_cache=False).loss).backward()
    gradients = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()
    }
    return {name: each.float().cpu() for name, each in ({"loss": loss.detach()} | gradients).items()}


def _on(device, batch):
    return {name: each.to(device) for name, each in batch.items()}


def on_one_device(model):
    """For each kind of batch, the loss and every gradient."""
    return {kind: step(model, _on(model.device, alike)) for kind, (_, alike) in batches(model).items()}


def across(model, batch, mesh):
    """The mean of the ranks' results."""
    found = step(model, shard_batch(_on(model.device, batch), mesh))
    dist.all_reduce(total := torch.cat([each.flatten() for each in found.values()]).to(model.device))
    return dict(zip(found, (total.cpu() / mesh.size()).split([each.numel() for each in found.values()]), strict=True))


def largest_error(found, expected):
    """With its tensor's name. Some gradients, such as that of the keys' bias, are nothing but rounding."""
    floor = 1e-3 * max(each.norm() for name, each in expected.items() if name != "loss")
    errors = {
        name: (found[name].view_as(each) - each).norm() / (each.norm() + floor) for name, each in expected.items()
    }
    return max((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items())
