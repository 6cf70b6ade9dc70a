"""`sparsemesh trial`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sparsemesh.cli.output import (
    JsonOption,
    check_picture,
    check_writable,
    fail,
    print_table,
    progress_bar,
    to_json,
    user_errors,
)
from sparsemesh.extras import require
from sparsemesh.machine import default_device, describe

if TYPE_CHECKING:  # These need transformers, which the other commands do without.
    from sparsemesh.trial.plan import Plan
    from sparsemesh.trial.train import Run
    from sparsemesh.trial.verdict import Verdict

_MODEL_HELP = (
    "A folder, a name on huggingface.co, or a built-in: granite-1b-shape (default on a GPU) or tiny (on a CPU)."
)


def trial(
    model: Annotated[str | None, typer.Option(metavar="NAME_OR_DIR", help=_MODEL_HELP)] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Text to learn. Default: Python's manual.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 40 for the default model, 10 for yours.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Sequences in a step.")] = None,
    seq_len: Annotated[int | None, typer.Option(min=2, help="Tokens in a sequence.")] = None,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the loss curves to trial.png.")] = False,
    plot_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw them to this .png, .svg or .pdf.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Train a model twice, on stock experts and on ours, and compare loss, speed and memory.

    Example: sparsemesh trial --model ibm-granite/granite-3.1-1b-a400m-instruct --text notes.txt --plot
    """
    picture = plot_file or (Path("trial.png") if plot else None)
    device = default_device()
    with user_errors():
        require("hf")
        if picture:
            check_writable(picture, "--plot-file" if plot_file else "--plot")
            check_picture(picture, "--plot-file")
        from sparsemesh.trial.plan import make_plan
        from sparsemesh.trial.verdict import judge

        plan, tokens = make_plan(model, text, device, steps=steps, batch_size=batch_size, seq_len=seq_len)

    machine = describe(device)
    if not json:
        typer.echo(
            f"{plan.model}: {plan.parameters / 1e6:,.1f}M parameters in {plan.dtype}, on {machine['device']}\n"
            f"{plan.steps} steps of {plan.batch_size} x {plan.seq_len} with {plan.optimizer}, "
            f"on {plan.text_length:,} {plan.text_unit} of text"
        )
    runs = {
        "stock": _train(plan, tokens, "stock", None),
        "sparsemesh": _train(plan, tokens, "sparsemesh", "sparsemesh"),
    }
    verdict = judge(*runs.values())
    if json:
        result = {"format": 1, "machine": machine, "plan": asdict(plan), "verdict": verdict and asdict(verdict)}
        typer.echo(to_json(result | {"runs": {name: asdict(run) for name, run in runs.items()}}))
    else:
        _print_result(runs, verdict)
        if device.type != "cuda":
            typer.echo("The kernels need an NVIDIA GPU. Without one, this compares two plain-PyTorch paths.")
    if picture and any(run.losses for run in runs.values()):
        from sparsemesh.trial.plot import plot_losses

        plot_losses({name: run.losses for name, run in runs.items()}, f"{plan.model} on {machine['device']}", picture)
        typer.echo(f"The curves are in {picture}", err=True)
    if verdict is None:
        fail("; ".join(f"the {name} run {run.failure}" for name, run in runs.items() if run.failure))
    if not verdict.same_loss:
        fail("the two losses differ by more than rounding explains")


def _train(plan: "Plan", tokens: list[int], name: str, experts: str | None) -> "Run":
    from sparsemesh.trial.train import train

    with progress_bar() as bar:
        task = bar.add_task(name, total=plan.steps)
        return train(plan, tokens, experts, lambda run: bar.update(task, completed=len(run.losses)))


def _print_result(runs: "dict[str, Run]", verdict: "Verdict | None") -> None:
    rows = [
        [name, f"{run.losses[0]:.4f}", f"{run.losses[-1]:.4f}", f"{speed:,.0f}", f"{peak / 2**30:.2f}", path]
        for name, run in runs.items()
        if (speed := run.tokens_per_second) and (peak := run.peak_bytes) and (path := run.code_path)
    ]
    if rows:
        print_table([["", "first loss", "last loss", "tokens/s", "peak GiB", "code path"], *rows], justify_right=False)
    if verdict is not None:
        typer.echo(
            f"Loss:    {'the same' if verdict.same_loss else 'DIFFERENT'} (apart by {verdict.first_gap:.1g} at first, "
            f"{verdict.mean_gap:.1g} on average, {verdict.largest_gap:.1g} at most)\n"
            f"Speed:   {verdict.speedup:.2f}x stock's\n"
            f"Memory:  {abs(verdict.memory_saved):.0%} {'less' if verdict.memory_saved >= 0 else 'more'} at the peak"
        )
