"""A share's steps as torch operators, so that whatever watches torch's dispatcher can cost them without running them.

A `setting` is the wave's number, the count of waves, the rows that the config is chosen for, and the `Seats`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run, launching, without_autocast
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.operators import define_operator
from sparsemesh.moe.backends.torch import sort_slots
from sparsemesh.moe.configs import MoEShape, from_numbers
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.operators import OPTIONS, activation_of, spread_out
from sparsemesh.moe.parallel.share import plain
from sparsemesh.moe.parallel.share.problem import RowGradients, Seats, Stint
from sparsemesh.moe.problem import WHOLE, Experts, Routing, Wave
from sparsemesh.tuning.lookup import Op

_STINT = f"Tensor[] routing, Tensor?[] parameters, {OPTIONS}, int[] setting"


def _stint(
    routing: Sequence[Tensor], parameters: Sequence[Any], kind: str, limit: float | None, alpha: float | None,
    interleaved: bool, config: Sequence[int], setting: Sequence[int],
) -> tuple[Stint, Sequence[int], int]:  # fmt: skip
    wave, waves, usual_rows, *seats = setting
    experts = Experts._make([*parameters, activation_of(kind, limit, alpha), interleaved])
    return Stint(experts, Routing(*routing), Wave(wave, waves), Seats(*seats)), config, usual_rows


def _run(step: str, operands: Sequence[Any], stint: Stint, config: Sequence[int], usual_rows: int) -> Any:
    op: Op[Any, Any] = FORWARD if step == "forward" else BACKWARD
    down = stint.experts.down
    if not kernels_run("ExpertParallel", down.device, down.dtype):
        if not config:
            op.from_environment()
        with without_autocast(down.device):
            return getattr(plain, step)(*operands, stint)
    from sparsemesh.moe.parallel.share import dispatch

    gpu, shape = gpu_of(down.device), MoEShape._make([max(usual_rows, 1), *down.shape, down.element_size()])
    with launching(down.device):
        launch = partial(dispatch.run, step, operands, stint, gpu)
        return op.run(launch, shape, gpu, from_numbers(op.config_type, config), multi_rank=True)


def new_routing(indices: Tensor, groups: int, rows: int) -> list[Tensor]:
    """Room for a `Routing` of `[C, K]` slots."""
    return [indices.new_empty(shape, dtype=torch.int32) for shape in (groups + 1, rows, indices.shape)]


def _sort(indices: Tensor, groups: int, rows: int) -> list[Tensor]:
    if rows == 0 or indices.numel() == 0:
        offsets, slot_of_row, row_of_slot = new_routing(indices, groups, rows)
        return [offsets.zero_(), slot_of_row, row_of_slot.fill_(-1)]
    if not kernels_run("ExpertParallel", indices.device):
        offsets, slot_of_row, row_of_slot = sort_slots(indices, groups)
        return [offsets, torch.nn.functional.pad(slot_of_row, (0, rows - len(slot_of_row))).clone(), row_of_slot]
    from sparsemesh.moe.backends.triton import routing

    with launching(indices.device):
        return list(routing.sort_slots(indices, groups, rows))


def _sum(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None, out: Tensor) -> None:
    if rows.numel() == 0 or row_of_slot.numel() == 0:
        out.zero_()
    elif kernels_run("ExpertParallel", rows.device, rows.dtype):
        from sparsemesh.moe.backends.triton.permute import combine

        with launching(rows.device):
            combine(rows, row_of_slot, weights, out)
    else:
        plain.sum_rows(rows, row_of_slot, weights, out)


def _forward(tokens: Tensor, pre: Tensor | None, results: Tensor, *rest: Any) -> None:
    if results.numel() and tokens.numel():
        _run("forward", (tokens, pre, results), *_stint(*rest))


def _new_by_row(upstream: Tensor, weights: Tensor, pre: Tensor, *_: Any) -> Tensor:
    return pre.new_empty(pre.shape[0], dtype=torch.promote_types(pre.dtype, torch.float32))


def _backward(upstream: Tensor, weights: Tensor, pre: Tensor, *rest: Any) -> Any:
    if pre.numel() == 0 or upstream.numel() == 0:
        return _new_by_row(upstream, weights, pre)
    return _run("backward", (upstream, weights, pre, RowGradients(*rest[:3])), *_stint(*rest[3:]))


def _parameters(
    upstream: Tensor, tokens: Tensor | None, weights: Tensor, grad_pre: Tensor | None, hidden: Tensor | None,
    grads: Sequence[Tensor], needed: Sequence[bool], *rest: Any,
) -> None:  # fmt: skip
    stint, config, usual_rows = _stint(*rest)
    is_idle = stint.routing.slot_of_row.numel() == 0 or upstream.numel() == 0
    if is_idle or not kernels_run("ExpertParallel", upstream.device, upstream.dtype):
        for grad in grads:
            grad.zero_()
    if not is_idle:
        routing = stint.routing._replace(offsets=stint.routing.offsets[:: stint.wave.of].contiguous())
        inner, wanted = RowGradients(grad_pre, hidden, None), spread_out(grads, [False, False, *needed])
        whole = stint._replace(routing=routing, wave=WHOLE)
        _run("parameters", (upstream, tokens, weights, inner, wanted), whole, config, usual_rows)


share_sort = define_operator("share_sort(Tensor indices, int groups, int rows) -> Tensor[]", _sort, new_routing)
share_sum = define_operator("share_sum(Tensor rows, Tensor row_of_slot, Tensor? weights, Tensor(a!) out) -> ()", _sum)
share_forward = define_operator(
    f"share_forward(Tensor tokens, Tensor(a!)? pre, Tensor(b!) results, {_STINT}) -> ()", _forward
)
share_backward = define_operator(
    "share_backward(Tensor upstream, Tensor weights, Tensor pre, Tensor(a!)? grad_pre, Tensor(b!)? hidden,"
    f" Tensor(c!)? grad_rows, {_STINT}) -> Tensor",
    _backward,
    _new_by_row,
)
share_parameters = define_operator(
    "share_parameters(Tensor upstream, Tensor? tokens, Tensor weights, Tensor? grad_pre, Tensor? hidden,"
    f" Tensor(a!)[] grads, bool[] needed, {_STINT}) -> ()",
    _parameters,
)
