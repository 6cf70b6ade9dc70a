"""`sparsemesh trial` on several ranks."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import typer

from sparsemesh.core.launch import Job
from sparsemesh.tools.output import fail, print_json, print_table
from sparsemesh.tools.ranks import describe_job, running, where

if TYPE_CHECKING:  # These need transformers, which the other commands do without.
    from collections.abc import Callable

    from sparsemesh.trial.across import Report
    from sparsemesh.trial.plan import Plan
    from sparsemesh.trial.split import Split
    from sparsemesh.trial.train import Run
    from sparsemesh.trial.verdict import Agreement, Verdict


def as_record(plan: "Plan", verdict: "Verdict | Agreement | None", runs: "dict[str, Run]") -> dict[str, Any]:
    """What the JSON of every trial has, on a mesh or not."""
    by_name = {name: asdict(run) for name, run in runs.items()}
    return {"plan": asdict(plan), "verdict": verdict and asdict(verdict), "runs": by_name}


def run_across(
    job: Job, split: "Split", plan: "Plan", tokens: list[int], json: bool, draw: "Callable[[dict[str, Run]], None]"
) -> None:
    """Train, report, and fail unless the mesh follows one device."""
    from sparsemesh.trial.across import count_steps, train_both
    from sparsemesh.trial.verdict import judge_mesh

    setting = describe_job(job)
    if job.leads and not json:
        typer.echo(f"{plan.describe(where(setting))}\nThe mesh is {split}, under FSDP2")
    with running(job, partial(train_both, plan, split, tokens), count_steps(plan)) as outcome:
        report: Report | None = outcome.told[0][-1] if outcome.told[0] else None
        runs = {"one device": report.alone, "mesh": report.together} if report else {}
        verdict = judge_mesh(*report, plan.dtype) if report and not outcome.fault else None
        if job.leads and json:
            result = {**setting, "shared_gpus": outcome.shared_gpus, "split": split._asdict()}
            result |= as_record(plan, verdict, runs)
            print_json(result | {"fault": outcome.fault and outcome.fault._asdict()})
        elif job.leads and report and verdict:
            _print_result(report, verdict, outcome.shared_gpus)
        if job.leads:
            draw(runs)
        if verdict is None or not verdict.follows:
            if not job.leads:
                raise typer.Exit(1)
            fail(outcome.fault.message if outcome.fault else "the mesh does not follow one device")


def _print_result(report: "Report", verdict: "Agreement", shared_gpus: bool) -> None:
    alone, together, _ = report
    pairs = list(enumerate(zip(alone.losses, together.losses, strict=True), start=1))
    shown = dict([pairs[0], *pairs[:: -max(len(pairs) // 4, 1)][::-1]])
    rows = [[str(step), f"{one:.6f}", f"{many:.6f}", f"{many - one:+.1e}"] for step, (one, many) in shown.items()]
    print_table([["step", "loss on one device", "on the mesh", "gap"], *rows])
    speeds = f"{together.tokens_per_second:,.0f} tokens/s, against {alone.tokens_per_second:,.0f} on one device"
    typer.echo(
        f"Loss:       {'the same' if verdict.same_loss else 'DIFFERENT'} "
        f"(apart by {verdict.largest_gap:.1e} at most, and {verdict.allowed_gap:.1e} is allowed)\n"
        f"Gradients:  {'the same' if verdict.same_gradients else 'DIFFERENT'} (in step 1, apart by "
        f"{verdict.gradient_gap:.1e} of their norm at most, and {verdict.allowed_gradient_gap:.1e} is allowed; "
        f"the furthest is {verdict.furthest})\n"
        f"Speed:      {speeds}{'; the ranks take turns on a GPU' * shared_gpus}\n"
        f"Experts:    {together.code_path}, against {alone.code_path}"
    )
