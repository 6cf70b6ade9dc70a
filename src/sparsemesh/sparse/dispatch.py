"""Each op on the GPU: on its Hopper kernel if the config asks for that and it can run, and else on Triton's."""

from torch import Tensor

from sparsemesh.card import Card
from sparsemesh.paths import hopper_runs
from sparsemesh.sparse.configs import AttendConfig, GradientConfig, PoolConfig, ScoreConfig
from sparsemesh.sparse.hopper import plans
from sparsemesh.sparse.kernels import backward, forward, pooling, scoring
from sparsemesh.sparse.problem import Attention, Gradients, Scoring


def pool_keys(keys: Tensor, gate: Tensor, bias: Tensor, out: Tensor, config: PoolConfig, card: Card) -> None:
    """Fill `out`, which is contiguous, as are the results below."""
    pooling.pool_keys(keys, gate, bias, out, config)


def index_scores(call: Scoring, out: Tensor, config: ScoreConfig, card: Card) -> None:
    """Fill `out`."""
    if config.hopper and hopper_runs("index_scores", card) and plans.can_score(call):
        plans.index_scores(call, out, config, card)
    else:
        scoring.index_scores(call, out, ScoreConfig() if config.hopper else config)


def sparse_forward(call: Attention, out: Tensor, lse: Tensor, config: AttendConfig, card: Card) -> None:
    """Fill `out` and `lse`."""
    if config.hopper and hopper_runs("sparse_attention", card) and plans.can_attend(call):
        plans.attend(call, out, lse, config, card)
    else:
        forward.attend(call, out, lse, config, card)


def sparse_backward(call: Attention, gradients: Gradients, config: GradientConfig, card: Card) -> None:
    """Fill `grad_q` and `grad_kv`, those that are there."""
    backward.attend_backward(call, gradients, config)
