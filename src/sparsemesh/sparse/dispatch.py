"""Each op on the GPU: on its Hopper kernel if the config asks for that and it can run, and else on Triton's."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsemesh.core.backends import hopper_runs
from sparsemesh.core.devices import GPU
from sparsemesh.sparse.backends.hopper import attention as hopper_attention
from sparsemesh.sparse.backends.hopper import backward as hopper_backward
from sparsemesh.sparse.backends.hopper import scoring as hopper_scoring
from sparsemesh.sparse.backends.triton import backward, forward, pooling, scoring
from sparsemesh.sparse.configs import AttendConfig, AttendShape, GradientConfig, PoolConfig, ScoreConfig, ScoreShape
from sparsemesh.sparse.grouped.backends.triton import by_key, by_query
from sparsemesh.sparse.grouped.configs import GatherConfig, InverseConfig
from sparsemesh.sparse.grouped.problem import Grouped, GroupedGradients
from sparsemesh.sparse.menu import ATTEND, GRADIENT, SCORE
from sparsemesh.sparse.problem import Attention, Gradients, Scales, Scoring
from sparsemesh.tuning.lookup import Op


def _in_triton(op: Op[Any, Any], config: Any, shape: ScoreShape | AttendShape, gpu: GPU) -> Any:
    """A Hopper config gives way to the first other one that suits."""
    others = (line.config for line in op.menu(gpu).values() if not line.config.hopper and line.suits(shape))
    return next(others) if config.hopper else config


def _one_query(call: Attention) -> AttendShape:
    return AttendShape._make([1, call.indices.shape[2], *call.q.shape[2:], call.value_dim, call.q.element_size()])


def pool_keys(keys: Tensor, gate: Tensor, bias: Tensor, out: Tensor, config: PoolConfig, gpu: GPU) -> None:
    """Fill `out`, which is contiguous, as are the results below."""
    pooling.pool_keys(keys, gate, bias, out, config)


def index_scores(call: Scoring, out: Tensor, config: ScoreConfig, gpu: GPU, scales: Scales | None = None) -> None:
    """Fill `out`. FP8 has `scales`."""
    if config.hopper and hopper_runs("index_scores", gpu) and hopper_scoring.can_score(call, scales):
        hopper_scoring.index_scores(call, out, config, gpu, scales)
    else:
        shape = ScoreShape._make([*out.shape, *call.q.shape[2:], call.q.element_size()])
        scoring.index_scores(call, out, _in_triton(SCORE, config, shape, gpu), gpu, scales)


def sparse_forward(
    call: Attention, out: Tensor, lse: Tensor, config: AttendConfig, gpu: GPU, may_split: bool = True
) -> None:
    """Fill `out` and `lse`."""
    attend = hopper_attention.attend
    if not (config.hopper and hopper_runs("sparse_attention", gpu) and hopper_attention.can_attend(call)):
        attend, config = forward.attend, _in_triton(ATTEND, config, _one_query(call), gpu)
    attend(call, out, lse, config if may_split else replace(config, resident=0), gpu)


def sparse_backward(call: Attention, gradients: Gradients, config: GradientConfig, gpu: GPU) -> Tensor | None:
    """Fill `grad_q` if it is there. Returns dkv, which is summed in `grad_kv` and may have been rounded since."""
    wants_hopper = config.hopper and not backward.must_add_in_order(gradients)
    if wants_hopper and hopper_runs("sparse_attention", gpu) and hopper_backward.can_differentiate(call, gradients):
        return hopper_backward.attend_backward(call, gradients, gpu)
    backward.attend_backward(call, gradients, _in_triton(GRADIENT, config, _one_query(call), gpu))
    return gradients.grad_kv


def grouped_forward(
    call: Grouped, out: Tensor, lse: Tensor, config: GatherConfig, gpu: GPU, may_split: bool = True
) -> None:
    """Fill `out` and `lse`."""
    by_query.attend(call, out, lse, config if may_split else replace(config, resident=0), gpu)


def grouped_backward(call: Grouped, gradients: GroupedGradients, config: InverseConfig, gpu: GPU) -> None:
    """Fill `grad_q`, and `grad_kv` if it is there."""
    by_head = by_query.query_gradient(call, gradients, config.gathered)
    if gradients.grad_kv is not None:
        by_key.kv_gradient(call, [gradients.grad_out, *by_head], gradients.grad_kv, config)
