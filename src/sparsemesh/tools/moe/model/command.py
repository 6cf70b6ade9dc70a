"""`bench model`."""

import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer

from sparsemesh.core.extras import require
from sparsemesh.moe.lora import MAX_RANK
from sparsemesh.moe.quantized.formats import FORMATS
from sparsemesh.tools.bench.command import OutputOption, bench_device, chosen, new_result, run_all
from sparsemesh.tools.bench.report import OURS, Record
from sparsemesh.tools.machine import version_of
from sparsemesh.tools.moe.model.report import TABLES
from sparsemesh.tools.moe.model.settings import Compiled, Factors, Job, Settings
from sparsemesh.tools.moe.report import runs_of
from sparsemesh.tools.output import JsonOption, fail, user_errors

_LARGE = ("granite-1b-shape", "qwen3-30b-shape", "gpt-oss-120b-shape")
_JOBS_RANK = 16
_MODEL_HELP = f"As for `sparsemesh trial`. Default: {_LARGE[0]}, or with --lora or --job {_LARGE[1]}."
_LORA_HELP = f"Train LoRA on attention and experts, through PEFT, checkpointed. Default with --job: {_JOBS_RANK}."
_FORMAT_HELP = f"With --lora: measure whole steps on random experts in {', '.join(FORMATS)}."
_COMPILED_HELP = "Who also trains with compiled layers. Default: both with --job, or else none."


def _check(settings: Settings, jobs: list[Job]) -> None:
    if settings.format is None:
        if settings.attention or settings.factors != Factors.float32:
            fail("--attention and --factors need a --format; give one, or leave them out", status=2)
        return
    chosen([settings.format], FORMATS, "--format")
    if jobs or settings.compiled != Compiled.none:
        fail(
            "--job and --compiled are not for --format; leave them out, or run `sparsemesh trial --quantize`", status=2
        )
    if not settings.rank:
        fail("quantized experts are frozen, so --format needs --lora RANK", status=2)


def bench_model(
    model: Annotated[str | None, typer.Option(metavar="NAME_OR_DIR", help=_MODEL_HELP)] = None,
    job: Annotated[list[Job] | None, typer.Option(help="Repeatable. Run these jobs, all on one model.")] = None,
    compiled: Annotated[Compiled | None, typer.Option(help=_COMPILED_HELP)] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="In training. Default: 4, or 1 with --job.")] = None,
    seq_len: Annotated[int, typer.Option(min=2)] = 4096,
    lora: Annotated[int | None, typer.Option(min=1, max=MAX_RANK, metavar="RANK", help=_LORA_HELP)] = None,
    layers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Fewer layers of a built-in model.")] = None,
    format: Annotated[str | None, typer.Option(metavar="NAME", help=_FORMAT_HELP)] = None,
    attention: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --format: transformers' attn_implementation.")
    ] = None,
    factors: Annotated[Factors, typer.Option(help="With --format: the adapter's dtype.")] = Factors.float32,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time a whole transformers model on its default experts and on ours: forward+backward, or whole jobs.

    Example: sparsemesh bench model --batch-size 2

    Example: sparsemesh bench model --job all
    """
    jobs = list(Job) if Job.all in (job or ()) else job or []
    lora = lora or (_JOBS_RANK if jobs else None)
    settings = Settings(
        model or _LARGE[bool(lora)], batch_size or (1 if jobs else 4), seq_len, layers, lora,
        compiled or (Compiled.both if jobs else Compiled.none), format, attention, factors,
    )  # fmt: skip
    _check(settings, jobs)
    device = bench_device(settings.model not in _LARGE, "a smaller --model")
    kind = "jobs" if jobs else "quantized-model" if format else "model"
    packages = ["peft"] * bool(lora) + ["trl"] * (Job.trainer in jobs)
    result = new_result(kind, device, output) | {name: version_of(name) for name in packages}
    with user_errors():
        require("hf")
        from sparsemesh.tools.moe.model.jobs import plan_rows
        from sparsemesh.trial.train import is_out_of_memory

        rows = plan_rows(settings, jobs, device)

    start = time.perf_counter()

    def run(name: str, note: Callable[[str], None]) -> Record:
        began = time.perf_counter()

        def log(doing: str) -> None:
            typer.echo(f"{time.perf_counter() - start:4.0f} s  {name}: {doing}", err=True)

        try:
            return rows[name](log if jobs and not sys.stderr.isatty() else note) | {
                "wall_seconds": time.perf_counter() - began
            }
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            fail("out of memory; lower --layers, --batch-size or --seq-len")

    run_all(list(rows), run, result, TABLES[kind], output, json)
    for name, records in runs_of(result).items():
        if bad := [own for own, each in records.items() if own.startswith(OURS) and each["status"] != "ok"]:
            fail(f"{bad[0]} has no right result on {name}, so it was not timed")
