"""`sparsemesh trial`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sparsemesh.cli.trial_mesh import as_record, run_across
from sparsemesh.core.extras import require
from sparsemesh.core.launch import plan_job
from sparsemesh.core.launch.job import is_under_torchrun
from sparsemesh.tools.machine import default_device, describe
from sparsemesh.tools.output import (
    JsonOption,
    check_picture,
    check_writable,
    fail,
    print_json,
    print_table,
    progress_bar,
    user_errors,
    warn,
    writing,
)
from sparsemesh.tools.ranks import BackendOption

if TYPE_CHECKING:  # These need transformers, which the other commands do without.
    from sparsemesh.trial.plan import Plan
    from sparsemesh.trial.train import Run
    from sparsemesh.trial.verdict import Verdict

_MODEL_HELP = (
    "A folder, a name on huggingface.co, or a built-in: granite-1b-shape (default on a GPU), tiny (on a CPU) or "
    "qwen3-tiny (on a mesh)."
)
_TEXT_HELP = "Text to learn, or a .jsonl of text or messages records. Default: Python's manual."
_QUANTIZE_HELP = "Pack the experts in fp8, mxfp4, int4 or nf4. Stock gets the same values, dequantized."
_STEPS_HELP = "Default: 40 for the default model, 10 for yours, 20 on a mesh."
_RANKS_HELP = "Default: torchrun's, or ep x cp. Those beyond ep x cp are data parallel."
_TIMEOUT_HELP = "On a mesh, end the run if a rank takes this long over one step."


def trial(
    model: Annotated[str | None, typer.Option(metavar="NAME_OR_DIR", help=_MODEL_HELP)] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help=_TEXT_HELP)] = None,
    steps: Annotated[int | None, typer.Option(min=1, help=_STEPS_HELP)] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Sequences in a step.")] = None,
    seq_len: Annotated[int | None, typer.Option(min=2, help="Tokens in a sequence.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="bfloat16|float32", help="Default: bfloat16 on a GPU.")] = None,
    lora: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="RANK", help="Train only LoRA, on attention and experts.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="FORMAT", help=_QUANTIZE_HELP)] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Compile each decoder layer, in both runs.")] = False,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="Recompute each layer in backward.")] = False,
    ep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Spread the experts over N ranks.")] = None,
    cp: Annotated[int | None, typer.Option(min=1, metavar="N", help="Split each sequence among N ranks.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, metavar="N", help=_RANKS_HELP)] = None,
    backend: BackendOption = None,
    timeout: Annotated[float, typer.Option(min=1, max=86400, metavar="SECONDS", help=_TIMEOUT_HELP)] = 600,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the loss curves to trial.png.")] = False,
    plot_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw them to this .png, .svg or .pdf.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Train a model twice, on stock experts and on ours, and compare loss, speed and memory.

    With --ep, --cp or --ranks, or under torchrun, the second run is on a mesh under FSDP2, and must follow the first.

    Example: sparsemesh trial --model ibm-granite/granite-3.1-1b-a400m-instruct --text notes.txt --plot

    Example: sparsemesh trial --lora 16 --quantize mxfp4 --compile --checkpointing

    Example: torchrun --nproc-per-node 4 -m sparsemesh trial --ep 2 --cp 2
    """
    picture = plot_file or (Path("trial.png") if plot else None)
    device = default_device()
    with user_errors():
        require("hf")
        if picture:
            check_writable(picture, "--plot-file" if plot_file else "--plot")
            check_picture(picture, "--plot-file")
        from sparsemesh.trial.plan import make_plan
        from sparsemesh.trial.recipe import Recipe
        from sparsemesh.trial.split import Split
        from sparsemesh.trial.verdict import judge

        job = split = None
        if ep or cp or ranks or backend or is_under_torchrun():
            ep, cp = ep or 1, cp or 1
            job = plan_job(backend, ranks if is_under_torchrun() else ranks or ep * cp, timeout)
            split, device = Split.of(job.size, ep, cp), job.device(job.own_ranks[0])
        plan, tokens = make_plan(
            model, text, device, steps=steps, batch_size=batch_size, seq_len=seq_len, dtype=dtype, split=split,
            recipe=Recipe(lora, quantize, compile, checkpointing),
        )  # fmt: skip

    machine = describe(device)
    draw = partial(_draw, picture, f"{plan.model} on {machine['device']}")
    if job and split:
        return run_across(job, split, plan, tokens, json, draw)
    if not json:
        typer.echo(plan.describe(str(machine["device"])))
    runs = {name: _train(plan, tokens, name) for name in ("stock", "sparsemesh")}
    verdict = judge(*runs.values())
    if json:
        print_json({"machine": machine} | as_record(plan, verdict, runs))
    else:
        _print_result(runs, verdict)
        if device.type != "cuda":
            typer.echo("The kernels need an NVIDIA GPU. Without one, this compares two plain-PyTorch paths.")
    for name, run in runs.items():
        if run.generate_failure:
            warn(f"generate failed in the {name} run: {run.generate_failure}")
    draw(runs)
    if verdict is None:
        fail("; ".join(f"the {name} run {run.failure}" for name, run in runs.items() if run.failure))
    if not verdict.same_loss:
        fail("the two losses differ by more than rounding explains")


def _draw(picture: Path | None, title: str, runs: "dict[str, Run]") -> None:
    if picture and any(run.losses for run in runs.values()):
        from sparsemesh.trial.plot import plot_losses

        with writing(picture):
            plot_losses({name: run.losses for name, run in runs.items()}, title, picture)
        typer.echo(f"The curves are in {picture}", err=True)


def _train(plan: "Plan", tokens: list[int], name: str) -> "Run":
    from sparsemesh.trial.train import train

    with user_errors(), progress_bar(name, plan.steps) as update:
        return train(plan, tokens, name != "stock", lambda run: update(completed=len(run.losses)))


def _row(name: str, run: "Run") -> list[str]:
    speeds = [f"{run.tokens_per_second:,.0f}", f"{run.generated_per_second:,.1f}" if run.generated_per_second else ""]
    losses, peak = (f"{run.losses[at]:.4f}" for at in (0, -1)), f"{(run.peak_bytes or 0) / 2**30:.2f}"
    return [name, *losses, *speeds, peak, f"{run.seconds[0]:.1f}", run.code_path or ""]


def _print_result(runs: "dict[str, Run]", verdict: "Verdict | None") -> None:
    heading = ["", "first loss", "last loss", "tokens/s", "generated/s", "peak GiB", "step 1, s", "code path"]
    if rows := [_row(name, run) for name, run in runs.items() if run.tokens_per_second]:
        print_table([heading, *rows], justify_right=False)
    if verdict is not None:
        generating = f" in training, {verdict.generate_speedup:.2f}x in generate" if verdict.generate_speedup else ""
        typer.echo(
            f"Loss:    {'the same' if verdict.same_loss else 'DIFFERENT'} (apart by {verdict.first_gap:.1g} at first, "
            f"{verdict.mean_gap:.1g} on average, {verdict.largest_gap:.1g} at most)\n"
            f"Speed:   {verdict.speedup:.2f}x stock's{generating}\n"
            f"Memory:  {abs(verdict.memory_saved):.0%} {'less' if verdict.memory_saved >= 0 else 'more'} at the peak"
        )
