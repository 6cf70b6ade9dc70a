"""Problems for `index_scores` in FP8, and the faults that the gate plants in them."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.devices import GPU
from sparsemesh.core.fp8 import E4M3
from sparsemesh.sparse.configs import ScoreConfig, ScoreShape
from sparsemesh.sparse.menu import SCORE
from sparsemesh.sparse.problem import Scales, Scoring
from sparsemesh.tools.check.findings import INACCURATE, Tensors
from sparsemesh.tools.check.repeats import RedArm, Run
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.sparse.cases import ScoreProblem
from sparsemesh.tools.sparse.truth import Truth, score_truth
from sparsemesh.tuning.lookup import Op

_SPREAD = 64
"""The codes' standard deviation. 448 is seven of them."""


class Scaled(NamedTuple):
    """A call in FP8."""

    call: Scoring
    scales: Scales


def _codes(values: Tensor) -> Tensor:
    """In the same place of a buffer as long, so that a cache keeps the pages of NaN around it."""
    whole = values.as_strided((values.untyped_storage().nbytes() // values.element_size(),), (1,), 0)
    return (whole * _SPREAD).to(E4M3).as_strided(values.shape, values.stride(), values.storage_offset())


def _packed(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same as views of rows that end in their scale, as a patched model caches them. All else there is NaN."""
    pages, page_size, dim = codes.shape
    rows = codes.new_full((pages + 2, page_size, dim + 16), 255, dtype=torch.uint8)[1:-1]
    return rows[..., :dim].view(E4M3).copy_(codes), rows.view(torch.float32)[..., -1].copy_(scales)


@dataclass(frozen=True)
class FP8ScoreProblem:
    """The call of another problem, with e4m3 for its queries and keys."""

    op: ClassVar[Op[Any, Any]] = SCORE
    dtype: ClassVar[torch.dtype] = E4M3
    sizes: ScoreProblem
    packed: bool = False

    def __str__(self) -> str:
        return f"{self.sizes}, rounded to FP8" + (", in rows that end in their scale" if self.packed else "")

    @property
    def shape(self) -> ScoreShape:
        """What the operator looks up."""
        return self.sizes.shape._replace(element_size=E4M3.itemsize)

    def inputs(self, device: torch.device, seed: int = 0) -> Scaled:
        """The scales differ from row to row, and are no powers of two. A key of NaN has NaN as its scale too."""
        call, normal = self.sizes.inputs(device, seed), sampler(device, torch.float32, 3 * seed + 3)
        q, pages = call.q, call.keys.pages
        q_scales, key_scales = (normal(each.shape[:-1], 0.5).exp() / _SPREAD for each in (q, pages))
        codes, key_scales = _codes(pages), key_scales.masked_fill(pages[..., 0].isnan(), torch.nan)
        if self.packed:
            codes, key_scales = _packed(codes, key_scales)
        return Scaled(call._replace(q=_codes(q), keys=call.keys._replace(pages=codes)), Scales(q_scales, key_scales))

    def launch(self, inputs: Scaled, config: ScoreConfig, gpu: GPU) -> Tensors:
        """Run a config, whatever is set or tuned."""
        return self.sizes.launch(inputs.call, config, gpu, inputs.scales)

    def truth(self, inputs: Scaled) -> Truth:
        """Of all the results."""
        return score_truth(inputs.call, self.sizes.parts(inputs.call.q), inputs.scales)


def _swap_two_heads_scales(run: Run, inputs: Scaled, repeat: int) -> Tensors:
    scales = inputs.scales.q.clone()
    scales[..., -2:] = scales[..., -2:].flip(2)
    return run(inputs._replace(scales=inputs.scales._replace(q=scales)))


def _borrow_a_keys_scale(run: Run, inputs: Scaled, repeat: int) -> Tensors:
    scales = inputs.scales.keys.clone()
    scales[:, 15::16] = scales[:, 14:-1:16]
    return run(inputs._replace(scales=inputs.scales._replace(keys=scales)))


FP8_RED_ARMS = [
    RedArm("in FP8, the last two heads have each other's scales", INACCURATE, _swap_two_heads_scales),
    RedArm("in FP8, every sixteenth key has its neighbour's scale", INACCURATE, _borrow_a_keys_scale),
]
