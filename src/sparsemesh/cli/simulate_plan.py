"""`sparsemesh simulate plan`."""

import gc
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparsemesh.core.extras import require
from sparsemesh.tools.output import JsonOption, fail, print_result, print_table, progress_bar, user_errors

if TYPE_CHECKING:  # These need transformers, which the other commands do without.
    from sparsemesh.sim.planner.search import Candidate
    from sparsemesh.sim.planner.step import Recipe

TOPOLOGY_HELP = "A YAML file, or h100-8, a100-8, b200-8, cube-4x4, or several of one, as in h100-2x8."
_MODEL_HELP = (
    "A folder or config.json, a name on huggingface.co, qwen3-30b-shape, gpt-oss-120b-shape or granite-1b-shape. "
    "No weights are read."
)
_BATCH_HELP = "Sequences in a step, on all ranks together. Default: one for each rank."
_MASTER_HELP = "Keep weights, gradients and AdamW's state in float32, and only compute in bfloat16."
_LORA_HELP = "Train only a PEFT adapter on attention and experts."
_QUANTIZE_HELP = "Hold the experts frozen, in fp8, mxfp4, int4 or nf4."
_FP8_HELP = "Round the activations of experts in fp8 or mxfp4 to FP8."
_HOST_HELP = "The host's microseconds for each op. Default: 26, as measured beside H100s. 0 leaves the host out."
_MOST_SEQUENCES = 2**20


def plan(
    model: Annotated[str, typer.Option(metavar="NAME_OR_DIR", help=_MODEL_HELP)],
    topology: Annotated[str, typer.Option(metavar="NAME|FILE", help=TOPOLOGY_HELP)],
    seq_len: Annotated[int, typer.Option(min=2, metavar="N", help="Tokens in a sequence.")],
    batch_size: Annotated[int | None, typer.Option(min=1, max=_MOST_SEQUENCES, metavar="N", help=_BATCH_HELP)] = None,
    ranks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: one on each device.")] = None,
    ep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Try only this size of expert parallel.")] = None,
    cp: Annotated[int | None, typer.Option(min=1, metavar="N", help="Try only this size of context parallel.")] = None,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="Recompute each layer in backward.")] = False,
    master_weights: Annotated[bool, typer.Option("--master-weights", help=_MASTER_HELP)] = False,
    lora: Annotated[int | None, typer.Option(min=1, max=256, metavar="RANK", help=_LORA_HELP)] = None,
    quantize: Annotated[str | None, typer.Option(metavar="FORMAT", help=_QUANTIZE_HELP)] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help=_FP8_HELP)] = False,
    host_us: Annotated[float | None, typer.Option(min=0, max=1e4, metavar="US", help=_HOST_HELP)] = None,
    json: JsonOption = False,
) -> None:
    """Rank the splits into data, expert and context parallel by the predicted time of the trial's training step.

    Every split takes the same batch. The status is 1 if none fits in memory.

    Example: sparsemesh simulate plan --model Qwen/Qwen3-30B-A3B --topology h100-2x8 --seq-len 4096
    """
    from sparsemesh.sim import SimulationError, load_topology
    from sparsemesh.sim.api import count_ranks

    with user_errors():
        machine = load_topology(topology)
        ranks = count_ranks(machine, ranks)
        require("hf")
        from sparsemesh.sim.planner.search import USABLE, find_splits, rank_splits
        from sparsemesh.sim.planner.step import HOST_SECONDS, Recipe
        from sparsemesh.trial.adapter import require_peft
        from sparsemesh.trial.models import causal_skeleton, with_our_attention
        from sparsemesh.trial.packed import check_format

        check_format(quantize, fp8)
        if lora:
            require_peft()
        if host_us is not None and math.isnan(host_us):
            raise ValueError("--host-us must be a number of microseconds; got nan")
        host = HOST_SECONDS if host_us is None else host_us / 1e6
        shell = with_our_attention(causal_skeleton(model))
        recipe = Recipe(batch_size or ranks, seq_len, checkpointing, master_weights, host, lora, quantize, fp8)
        splits, left_out = find_splits(shell, ranks, recipe, ep, cp)
    gc.freeze()  # Each simulation collects its garbage, and need not walk through the libraries for it.
    try:
        with user_errors(), progress_bar("simulating splits", len(splits)) as update:
            candidates, failed = rank_splits(shell, machine, splits, recipe, lambda: update(advance=1))
    except SimulationError as error:
        fail(str(error))
    finally:
        gc.unfreeze()  # Or Python could not free the libraries as it exits, which Triton's bindings report as leaks.
    assumed = [machine.note, *(note for each in candidates for note in each.prediction.notes)]
    result = {
        "predicted": True,
        "topology": machine.name,
        "ranks": ranks,
        "model": model,
        "parameters": shell.num_parameters(),
        **asdict(recipe),
        "usable_bytes": int(USABLE * machine.device.memory),
        "splits": [_row(each, recipe) for each in candidates],
        "left_out": left_out + failed,
        "notes": list(dict.fromkeys(filter(None, assumed))),
    }
    print_result(result, json, _print)
    if all(each.prediction.resting_bytes > result["usable_bytes"] for each in candidates):
        cures = ", or --lora RANK" * (not lora) + ", or --quantize FORMAT" * (not quantize)
        fail(f"no split fits, as the weights and AdamW's state alone are too large; take more ranks{cures}")
    if not candidates[0].fits:
        fail(f"no split fits; {'try --checkpointing, or ' * (not checkpointing)}take more ranks or a shorter --seq-len")


def _row(candidate: "Candidate", recipe: "Recipe") -> dict[str, Any]:
    found = candidate.prediction
    return candidate.split._asdict() | {
        "passes": candidate.passes,
        "seconds": found.seconds,
        "tokens_per_second": recipe.batch_size * recipe.seq_len / found.seconds,
        "compute_seconds": found.compute,
        "exposed_seconds": found.exposed,
        "idle_seconds": max(found.seconds - found.compute - found.exposed, 0),
        "peak_bytes": found.peak_bytes,
        "fits": candidate.fits,
    }


def _print(result: dict[str, Any]) -> None:
    weights = "float32 weights" if result["master_weights"] else "bfloat16"
    weights += f", experts in {result['format']}" * bool(result["format"]) + " with FP8 activations" * result["fp8"]
    weights += f", LoRA of rank {result['lora']}" * bool(result["lora"])
    typer.echo(
        f"{result['model']}: {result['parameters'] / 1e6:,.1f}M parameters, on {result['ranks']} of "
        f"{result['topology']}'s devices, with {result['usable_bytes'] / 2**30:.1f} GiB of each to use\n"
        f"Predicted for a step of {result['batch_size']} x {result['seq_len']} tokens on every split, with AdamW, "
        f"{weights} and {'no ' * (not result['checkpointing'])}checkpointing"
    )
    rows = [
        [
            *(str(row[key]) for key in ("dp", "ep", "cp", "passes")),
            f"{1e3 * row['seconds']:,.1f}",
            f"{row['tokens_per_second']:,.0f}",
            *(f"{1e3 * row[f'{part}_seconds']:,.1f}" for part in ("compute", "exposed", "idle")),
            f"{row['peak_bytes'] / 2**30:,.1f}",
            "yes" if row["fits"] else "NO",
        ]
        for row in result["splits"]
    ]
    parts = ["compute", "exposed comm", "idle"]
    print_table([["dp", "ep", "cp", "passes", "step ms", "tokens/s", *parts, "peak GiB", "fits"], *rows])
    if any(row["idle_seconds"] > 0.1 * row["seconds"] for row in result["splits"][:3]):
        typer.echo(
            f"Idle GPUs wait for their hosts, which take {1e6 * result['host_seconds']:g} us over each op. A larger "
            "--batch-size may hide that, and --host-us 0 leaves it out."
        )
    for heading, key in (("Left out", "left_out"), ("Note", "notes")):
        for line in result[key]:
            typer.echo(f"{heading}: {line}")
