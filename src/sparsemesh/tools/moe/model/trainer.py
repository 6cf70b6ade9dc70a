"""LoRA through TRL's `SFTTrainer` as it comes, on lengths that change every step."""

import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from importlib import import_module
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from transformers import PrinterCallback, TrainerCallback
from transformers.models.byt5.tokenization_byt5 import ByT5Tokenizer

from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.bench.timing import summarize, with_peak
from sparsemesh.tools.moe.model.entering import Note, count_graphs, enter_each, hold_to_stock
from sparsemesh.tools.moe.model.settings import Variant
from sparsemesh.tools.moe.model.subject import Subject

LENGTHS = 10
_COMPILING_STEPS = 4
"""A graph that comes later is a recompile."""


class _Clock(TrainerCallback):
    """A step lasts from the end of the last, so it has the data loader and the logging too."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.times, self.graphs = device, list[float](), list[int]()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.graphs.append(count_graphs())

    on_train_begin = on_step_end


def draw_lengths(most: int) -> list[int]:
    """Two passes over lengths that are spread evenly, from a half of it to all. The longest needs no padding.

    cuDNN plans attention once for each padded length, in whichever variant meets it first. So only the second pass is
    timed, as it is like all but the start of a long run.
    """
    least, generator = max(most // 2, 2), random.Random(0)
    lengths = [least + (most - least) * at // (LENGTHS - 1) for at in range(LENGTHS)]
    return [most, *generator.sample(lengths[:-1], LENGTHS - 1), *generator.sample(lengths, LENGTHS)]


def _train(model: Any, rows: list[list[int]], batch_size: int, device: torch.device) -> tuple[_Clock, list[Record]]:
    """With the log of each step."""
    datasets, trl = import_module("datasets"), import_module("trl")
    datasets.disable_progress_bars()
    # The rows are tokens already, so the tokenizer only pads. This one needs no files.
    tokenizer, clock = ByT5Tokenizer(), _Clock(device)
    for config in (model.config, model.generation_config):  # Or Trainer does so, with a warning.
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    # Trainer leaves its settings in the environment, and TRL reports each trainer to the hub unless CI is set.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CI="1"), redirect_stdout(sys.stderr):
        settings = trl.SFTConfig(
            folder, per_device_train_batch_size=batch_size, num_train_epochs=1, max_length=None, bf16=True,
            train_sampling_strategy="sequential", use_cpu=device.type != "cuda",
            logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        data = datasets.Dataset.from_dict({"input_ids": rows})
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.accelerator.free_memory()
    return clock, [entry for entry in trainer.state.log_history if "loss" in entry]


def _figures(clock: _Clock, tokens: list[int]) -> Record:
    """Compiling is all the time beyond the usual pace, so it has our kernels and cuDNN's plans beside Inductor."""
    seconds = [end - start for start, end in pairwise(clock.times)]
    timed, counts = seconds[LENGTHS:], tokens[LENGTHS:]
    pace = statistics.median(each / count for each, count in zip(timed, counts, strict=True))
    return {
        "time": summarize([1e3 * each for each in timed]),
        "tokens_per_second": sum(counts) / sum(timed),
        "compile_seconds": max(sum(seconds) - pace * sum(tokens), 0),
        "graphs": clock.graphs[-1] - clock.graphs[0],
        "recompiles": clock.graphs[-1] - clock.graphs[_COMPILING_STEPS],
        "seconds": seconds,
    }


def run_trainer(subject: Subject, note: Note) -> Record:
    """One run of each variant, from the same adapter. Its figures count only if every step agrees with stock's."""
    batch_size, lengths = subject.settings.batch_size, draw_lengths(subject.settings.seq_len)
    drawn = subject.tokens(batch_size * len(lengths), max(lengths)).tolist()
    rows = [row[: lengths[at // batch_size]] for at, row in enumerate(drawn)]
    factors = {each: each.detach().to("cpu", copy=True) for each in subject.learner.parameters() if each.requires_grad}
    figures = {}

    def enter(variant: Variant) -> Record:
        model = subject.variant(variant, learning=True)
        try:
            (clock, log), peak = with_peak(lambda: _train(model, rows, batch_size, subject.device), subject.device)
        finally:
            for factor, start in factors.items():
                factor.grad = None
                factor.detach().copy_(start)
        figures[str(variant)] = _figures(clock, [batch_size * each for each in lengths])
        losses, norms = ([float(entry[key]) for entry in log] for key in ("loss", "grad_norm"))
        return {"loss": losses, "gradient_norm": norms, "peak_bytes": peak}

    hold_to_stock(records := enter_each(subject.settings.variants, enter, note))
    for name, record in records.items():
        record |= figures[name] if record["status"] == "ok" else {}
    shape = subject.shape(batch_size=batch_size, lengths=lengths, warm_steps=LENGTHS)
    return {"shape": shape, "implementations": records}
