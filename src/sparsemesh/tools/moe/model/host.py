"""How long one forward of the experts module keeps the host, on each of transformers' implementations and on ours."""

import copy
from functools import partial
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from sparsemesh.core.devices import host_memory
from sparsemesh.hf.experts.forward import experts_of, matrix_names
from sparsemesh.tools.bench import timing
from sparsemesh.tools.bench.report import OURS, Record
from sparsemesh.tools.check.accuracy import error_norms
from sparsemesh.tools.check.sampling import sampler
from sparsemesh.tools.moe.bench import OUR_BOUND, PEER_BOUND, judged
from sparsemesh.tools.moe.layers import model_layers
from sparsemesh.tools.moe.model.entering import Note, enter_each
from sparsemesh.tools.moe.model.subject import Subject, twin

TOKENS = (1, 16, 4096)
_EAGER, _BATCHED = "eager", "batched_mm"
_BUILT_IN = ("grouped_mm", _BATCHED, "auto")
"""transformers' others fetch their kernels from the hub."""


def _experts(subject: Subject, implementation: str) -> Any:
    (model := twin(subject.base).eval()).set_experts_implementation(implementation)
    return experts_of(model)[0]


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory() // 2


def _turn(work: timing.Work, calls: int, device: torch.device, whole: list[float]) -> list[float]:
    host, until_done = timing.time_host(work, calls, device)
    whole += until_done
    return host


def _measure(works: dict[str, timing.Work], device: torch.device) -> dict[str, Record]:
    wholes: dict[str, list[float]] = {name: [] for name in works}
    turns = {
        name: partial(_turn, work, timing.calls_a_turn(min(_turn(work, 2, device, []))), device, wholes[name])
        for name, work in works.items()
    }
    samples = timing.take_turns(turns, timing.LEAST_TURNS, timing.LEAST_TURNS * timing.TURN_MS)
    return {
        name: {"time": timing.summarize(samples[name]), "until_done": timing.summarize(wholes[name])} for name in works
    }


@torch.no_grad()
def run_host(tokens: int, subject: Subject, note: Note) -> Record:
    """On the first layer's experts, with even routing."""
    device, layer, eager = subject.device, model_layers(subject.settings.model)[0], _experts(subject, _EAGER)
    best, indices = layer.logits(tokens, 0, device).topk(layer.top_k)
    x, weights = sampler(device, layer.dtype, 0)((tokens, layer.model_width), 1), best.softmax(-1).to(layer.dtype)
    truth = copy.deepcopy(eager).double()(x.double(), indices, weights.double())
    plain, works = error_norms(eager(x, indices, weights), truth), dict[str, timing.Work]()
    copied = indices.numel() * max(getattr(eager, name)[0].nbytes for name in matrix_names(eager))

    def enter(name: str) -> Record:
        if name == _BATCHED and copied > _free_bytes(device):  # It copies an expert for each of a token's choices.
            return {"status": "too large"}
        work = partial(_experts(subject, name), x, indices, weights)
        ratios = [own / theirs for own, theirs in zip(error_norms(work(), truth), plain, strict=True)]
        if (record := judged({"out": ratios}, OUR_BOUND if name == OURS else PEER_BOUND))["status"] == "ok":
            works[name] = work
        return record

    records = enter_each([_EAGER, *(name for name in _BUILT_IN if name in ALL_EXPERTS_FUNCTIONS), OURS], enter, note)
    note("timing")
    for name, timings in _measure(works, device).items():
        records[name] |= timings
    return {"shape": subject.shape(tokens=tokens), "implementations": records}
