"""What the indexer's loss adds to one training layer."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.sparse.loss.api import indexer_loss
from sparsemesh.tools.bench.report import OURS, Record, verdict
from sparsemesh.tools.bench.timing import Work, measure, with_peak
from sparsemesh.tools.sparse.bench_layer import Layers, make_layers
from sparsemesh.tools.sparse.cases import Lists
from sparsemesh.tools.sparse.loss_cases import LossProblem

FROZEN = "frozen"
_SAMPLED = 32


def _check_op(layer: Any, tokens: int, device: torch.device) -> str | None:
    """The public function against float64, on a few queries of the layer's sizes."""
    indexer, rank = layer.indexer, layer.kv_lora_rank
    lists = Lists(
        1, _SAMPLED, tokens, indexer.index_topk, layer.num_heads, rank + layer.qk_rope_head_dim, rank, hard=False
    )
    problem = LossProblem(lists, indexer.n_heads, indexer.head_dim)
    student, teacher, grad_loss = inputs = problem.inputs(device)
    index_q, keys, weights = leaves = [each.detach().requires_grad_() for each in student[:3]]
    loss = indexer_loss(index_q, keys, weights, *teacher[:3], student.indices, scale=teacher.scale)
    grads = zip(("dq", "dkeys", "dweights"), torch.autograd.grad(loss, leaves, grad_loss), strict=True)
    return problem.truth(inputs).objection({"loss": loss.detach(), **dict(grads)})


def _works(layers: Layers) -> dict[str, Work]:
    """Each returns the output and the loss, if it has one, and then the gradients of the indexer."""
    from sparsemesh.hf.sparse.lesson import LESSON, Lesson

    _, layer, hidden, angles, upstream, leaves = layers
    learners = list(layer.get_submodule("indexer").requires_grad_().parameters())
    counted = torch.ones(hidden.shape[:2], dtype=torch.bool, device=hidden.device)

    def frozen() -> list[Tensor]:
        out = layer(hidden, angles)[0]
        torch.autograd.grad(out, leaves, upstream)
        return [out.detach()]

    def taught() -> list[Tensor]:
        assert upstream is not None
        lesson = Lesson(counted, counted.numel())
        out, total = lesson.finish(layer(hidden, angles, **{LESSON: lesson})[0])
        loss = lesson.mean(total)
        grads = torch.autograd.grad((out, loss), [*leaves, *learners], (upstream, torch.ones_like(loss)))
        return [out.detach(), loss.detach(), *grads[len(leaves) :]]

    return {FROZEN: frozen, OURS: taught}


def _on_host(work: Any, device: torch.device) -> tuple[list[Tensor], int | None]:
    results, peak = with_peak(work, device)
    return [each.cpu() for each in results], peak


def run_taught_layer(tokens: int, tiny: bool, device: torch.device) -> Record:
    """Forward and backward, without a graph, as transformers runs it."""
    layers = make_layers(tokens, device, True, tiny)
    finding, works = _check_op(layers.ours, tokens, device), _works(layers)
    ((plain,), plain_peak), ((out, *learnt), peak) = (_on_host(works[name], device) for name in (FROZEN, OURS))
    if not torch.equal(out, plain):
        finding = finding or "the loss has changed the layer's output"
    if not all(each.isfinite().all() and each.any() for each in learnt):
        finding = finding or "the loss or a gradient of the indexer is zero or not finite"
    records = {FROZEN: verdict(None) | {"peak_bytes": plain_peak}, OURS: verdict(finding) | {"peak_bytes": peak}}
    for name, timing in ({} if finding else measure(works, device)).items():
        records[name]["time"] = timing
    return {
        "shape": {"tokens": tokens},
        "indexer_loss": None if finding else learnt[0].item(),
        "implementations": records,
    }
