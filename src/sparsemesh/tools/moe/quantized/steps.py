"""The steps of a row of `bench moe --format`. They run in a worker, which keeps their tensors from call to call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.devices import gpu_of
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.bench.report import Record, failure
from sparsemesh.tools.bench.timing import Timing, Work, captured, measure
from sparsemesh.tools.check.findings import Tensors
from sparsemesh.tools.check.worker import hold
from sparsemesh.tools.moe.bench import error_meter, judged
from sparsemesh.tools.moe.cases import MATRICES, Case, Layer
from sparsemesh.tools.moe.peers import Implementation
from sparsemesh.tools.moe.quantized.rows import Entrant, Row

_COPIED_BYTES = {"cuda": 2**30, "cpu": 2**22}


def _run(case: Case, layer: Implementation, is_training: bool) -> Tensors:
    if is_training:
        return case.run(layer, MATRICES)
    with torch.no_grad():
        return {"out": case.call(layer, case.tensors)}


def _avoid_minus_eight(pairs: Tensor) -> None:
    """Make each -8 a zero. Humming has a path of its own for int4 weights from -7 to 7, which it must not miss."""
    for shift in (0, 4):
        pairs |= (pairs >> shift & 15 == 0).to(torch.uint8) << shift + 3


class _Stage:
    """What the rows of one layer share: the weights at each size, and each entrant's repacked copy."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.device = device
        self.parameters: dict[Layer, Any] = {}
        self.loaded: dict[str, Implementation] = {}
        self.begin(0, False)

    def begin(self, tokens: int, is_training: bool) -> None:
        """Drop what the last row had."""
        self.tokens, self.is_training, self.run = tokens, is_training, partial(_run, is_training=is_training)
        self.cases: dict[Layer, Case] = {}
        self.meters: dict[Layer, Callable[[Case, Implementation], Record]] = {}
        self.works: dict[str, Work] = {}

    def weights(self, layer: Layer) -> Any:
        if (layer := replace(layer, fp8=False)) not in self.parameters:
            self.parameters[layer] = layer.parameters(self.device)
            for each in self.parameters[layer].values() if layer.format == "int4" else ():
                _avoid_minus_eight(each.data.view(torch.uint8))
        return self.parameters[layer]

    def case(self, layer: Layer) -> Case:
        """Every size has the same routing. Forward's is in the dtypes of vLLM's router, so no peer has to cast it."""
        if layer not in self.cases:
            best, indices = layer.logits(self.tokens, 0, self.device).topk(layer.top_k)
            case = layer.case(self.weights(layer), indices if self.is_training else indices.int())
            weights = best.softmax(-1).to(layer.dtype if self.is_training else torch.float32)
            options = {"fp8": True} if layer.fp8 else {}
            self.cases[layer] = replace(case, tensors=case.tensors | {"weights": weights}, options=options)
        return self.cases[layer]

    def implementation(self, entrant: Entrant) -> Implementation:
        if entrant.name not in self.loaded:
            assert entrant.load is not None
            matrices = self.weights(entrant.layer)
            self.loaded[entrant.name] = entrant.load(matrices["gate_up"], matrices["down"])
        return self.loaded[entrant.name]


def _survived(error: Exception, device: torch.device) -> Record:
    """The record of an error. If it left the GPU unusable this raises, which ends the worker."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return failure(error)


def rehearse(rows: Sequence[Row], entrant: Entrant, device: torch.device) -> str | None:
    """Run an entrant once in each of a layer's rows, which leaves its binaries on disk. Returns its last error."""
    stage, reason = hold(_Stage, rows[0].layer, device), None
    for row in rows:
        stage.begin(row.tokens, row.is_training)
        try:
            stage.run(stage.case(entrant.layer), stage.implementation(entrant))
        except Exception as error:
            reason = _survived(error, device)["reason"]
    if device.type == "cuda":
        torch.cuda.synchronize()
    return reason


def begin(row: Row, device: torch.device) -> Record:
    """Make the row's inputs. Returns the bytes of the experts that they use, and the configs that we take for them."""
    stage = hold(_Stage, row.layer, device)
    stage.begin(row.tokens, row.is_training)
    case, shape = stage.case(row.layer), row.layer.shape(row.tokens)
    packed = sum(each.data.nbytes + each.scales.nbytes for each in case.quantized.values())
    packed += sum(each.nbytes for name, each in case.tensors.items() if name in MATRICES)
    ops = (FORWARD, BACKWARD) if row.is_training else (FORWARD,)
    return {
        "weight_bytes": packed // row.layer.experts * len(case.indices.unique()),
        "configs": [op.choose(shape, gpu_of(device)).name for op in ops],
    }


def enter(row: Row, entrant: Entrant, graphs: bool, device: torch.device) -> Record:
    """Check an entrant against float64, and if it is right make it ready to be timed."""
    stage = hold(_Stage, row.layer, device)
    case = stage.case(entrant.layer)
    if entrant.layer not in stage.meters:
        stage.meters[entrant.layer] = error_meter(case, stage.run)
    try:
        layer = stage.implementation(entrant)
        record = judged(stage.meters[entrant.layer](case, layer), entrant.bound)
    except Exception as error:
        return _survived(error, device)
    if record["status"] == "ok":
        work = partial(stage.run, case, layer)
        stage.works[entrant.name] = captured(work) if graphs else work
        if graphs:  # A fault must show now, while it is plain whose it is.
            stage.works[entrant.name]()
            torch.cuda.synchronize()
    return record | {"graph": graphs, "sizes": [entrant.layer.model_width, entrant.layer.expert_width]}


def time_all(row: Row, device: torch.device) -> dict[str, Timing]:
    """Of those that have entered. In training the GPU's clock swings, by more than the formats differ."""
    longer = 5 if row.is_training and device.type == "cuda" else 1
    return measure(hold(_Stage, row.layer, device).works, device, longer=longer)


def copy_rate(device: torch.device) -> float:
    """The bytes that a large copy reads and writes in a second."""
    source = torch.ones(_COPIED_BYTES[device.type], dtype=torch.uint8, device=device)
    work = partial(torch.empty_like(source).copy_, source)
    return 2e3 * source.nbytes / measure({"copy": work}, device)["copy"]["ms"]
