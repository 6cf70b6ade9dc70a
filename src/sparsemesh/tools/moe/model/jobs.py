"""The rows of `bench model`."""

from collections.abc import Callable, Collection
from functools import partial
from importlib.util import find_spec

import torch

from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.moe.model import generate, host
from sparsemesh.tools.moe.model.entering import Note
from sparsemesh.tools.moe.model.quantized import run_quantized
from sparsemesh.tools.moe.model.settings import STOCK, Job, Settings
from sparsemesh.tools.moe.model.step import run_step
from sparsemesh.tools.moe.model.subject import Subject
from sparsemesh.trial.adapter import require_peft

Row = Callable[[Note], Record]


def _trainer(subject: Subject, note: Note) -> Record:
    from sparsemesh.tools.moe.model.trainer import run_trainer  # transformers' callbacks take a second to import.

    return run_trainer(subject, note)


def _named_by_experts(subject: Subject, note: Note) -> Record:
    """The lone step calls stock by its implementation."""
    row = run_step(subject, note)
    named = {name.replace(STOCK, row["shape"]["stock"]): each for name, each in row["implementations"].items()}
    return row | {"implementations": named}


def _of_job(job: Job, run: Callable[[Subject, Note], Record], subject: Subject, note: Note) -> Record:
    return {"job": job} | run(subject, note)


def plan_rows(settings: Settings, jobs: Collection[Job], device: torch.device) -> dict[str, Row]:
    """By their names. Whatever is missing or wrong is refused here, before the model is built."""
    if settings.rank and (not jobs or {Job.step, Job.trainer} & set(jobs)):
        require_peft()
    if Job.trainer in jobs and not (find_spec("trl") and find_spec("datasets")):
        raise ImportError("--job trainer needs TRL; run `pip install 'trl>=1.21'`, or name the other jobs")
    if Job.trainer in jobs and torch.cuda.device_count() > 1:
        raise ValueError("--job trainer would take every GPU that it sees; set CUDA_VISIBLE_DEVICES to one")
    subject = Subject(settings, device)
    if not jobs:
        return {settings.model: partial(run_quantized if settings.format else _named_by_experts, subject)}
    rows: dict[Job, dict[str, Callable[[Subject, Note], Record]]] = {
        Job.host: {f"host, T={tokens}": partial(host.run_host, tokens) for tokens in host.TOKENS},
        Job.generate: {f"generate, batch {size}": partial(generate.run_generate, size) for size in generate.BATCHES},
        Job.trainer: {"trainer": _trainer},
        Job.step: {"step": run_step},
    }
    return {name: partial(_of_job, job, run, subject) for job in rows if job in jobs for name, run in rows[job].items()}
