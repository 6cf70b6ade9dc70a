"""The two passes over one rank's experts, which a transport drives one wave at a time.

A rank's rows are sorted by expert, and within an expert by the wave in which their token arrives. So a wave can be
computed while the next is on its way, and a matrix's gradient is still one product over all of an expert's rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemesh.moe.operators import cast
from sparsemesh.moe.parallel.call import Call, Needed
from sparsemesh.moe.parallel.share.operators import share_backward, share_forward, share_parameters
from sparsemesh.moe.parallel.share.problem import RowGradients, Seats
from sparsemesh.moe.problem import new_gradient

Parameters = Sequence[Tensor | None]
"""gate_up, up, down, and the two biases."""

_ROWS_FOR_A_WAVE_MORE = (512, 1024, 4096)
"""Of an average expert. The simulator puts the gains there; no real link has confirmed them."""


def count_waves(usual_rows: int, experts: int, ranks: int, forced: int | None) -> int:
    """Each wave reads all the matrices, so there are several only where an expert has rows enough to hide that."""
    if ranks == 1:
        return 1
    return forced or 1 + sum(usual_rows >= experts * rows for rows in _ROWS_FOR_A_WAVE_MORE)


class _Pass:
    def __init__(
        self, parameters: Parameters, routing: Sequence[Tensor], call: Call, config: Sequence[int], usual_rows: int,
        seats: Seats,
    ) -> None:  # fmt: skip
        self._parameters: list[Any] = [cast(each, call.dtype) for each in parameters]
        self._operands = (list(routing), self._parameters, *call.function, config)
        waves = (routing[0].shape[0] - 1) // self._parameters[2].shape[0]
        self._rows, self._setting = routing[1].shape[0], (waves, usual_rows, *seats)

    def _stint(self, wave: int) -> tuple[Any, ...]:
        return *self._operands, [wave, *self._setting]

    def _new_rows(self, width: int, wanted: bool = True) -> Any:
        return self._parameters[2].new_empty(self._rows, width) if wanted else None


def pre_width(parameters: Sequence[Any]) -> int:
    """Columns of the pre-activation."""
    return int(parameters[0].shape[1] * (1 if parameters[1] is None else 2))


class Forward(_Pass):
    """From the received `tokens [C, H]` to `results [R, H]`. A wave's tokens need only be there when it runs."""

    def __init__(
        self, tokens: Tensor, parameters: Parameters, routing: Sequence[Tensor], call: Call, usual_rows: int,
        seats: Seats,
    ) -> None:  # fmt: skip
        super().__init__(parameters, routing, call, call.forward_config, usual_rows, seats)
        self._tokens = tokens
        self.pre: Tensor | None = self._new_rows(pre_width(parameters), any(call.needed))
        self.results: Tensor = self._new_rows(tokens.shape[1])

    def run(self, wave: int) -> None:
        """Fill one wave's rows of `results` and of `pre`."""
        share_forward(self._tokens, self.pre, self.results, *self._stint(wave))


def new_gradients(parameters: Parameters, needed: Needed) -> list[Tensor]:
    """Buffers for the gradients of the parameters that learn."""
    return [new_gradient(each) for each, need in zip(parameters, needed[2:], strict=True) if need and each is not None]


class Backward(_Pass):
    """From the received `upstream [C, H]` to the gradients of the rows, and at the end to those of the parameters."""

    def __init__(
        self, upstream: Tensor, weights: Tensor, pre: Tensor, parameters: Parameters, routing: Sequence[Tensor],
        call: Call, usual_rows: int, seats: Seats,
    ) -> None:  # fmt: skip
        super().__init__(parameters, routing, call, call.backward_config, usual_rows, seats)
        self._inputs, self._given, self._call = (upstream, weights, pre), parameters, call
        needed, (_, width, inner) = call.needed, self._parameters[2].shape
        self.rows = RowGradients(
            self._new_rows(pre.shape[1], needed.x or needed.tokens or needed.gate_up_bias),
            self._new_rows(inner, needed.down),
            self._new_rows(width, needed.x),
        )

    def run(self, wave: int) -> Tensor:
        """Fill one wave's part of `rows`. Return the routing weights' gradients `[R]`, right for that wave's rows."""
        by_row: Tensor = share_backward(*self._inputs, *self.rows, *self._stint(wave))
        return by_row

    def finish(self, tokens: Tensor | None) -> list[Tensor]:
        """The gradients of the parameters that learn. No peer waits for these, so they cover the last return."""
        (upstream, weights, _), needed = self._inputs, self._call.needed
        if grads := new_gradients(self._given, needed):
            share_parameters(upstream, tokens, weights, *self.rows[:2], grads, needed[2:], *self._stint(0))
            if self._call.divisor != 1:
                torch._foreach_div_(grads, self._call.divisor)
        return grads
