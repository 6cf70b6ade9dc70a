"""The benchmark of expert parallelism as tables."""

from sparsemesh.tools.bench.report import PHASES, Record, Table, with_spread
from sparsemesh.tools.moe.parallel.bench import ALONE


def _on_ranks(ways: Record, ranks: int, flops: float) -> Table:
    """Each figure is followed by its ratio to `fused_moe`'s."""
    rows = [["", "forward ms", "forward+backward ms", "TFLOP/s a GPU", "kept MiB"]]
    for way, records in ways.items():
        alone = records[ALONE]
        for name, own in records.items():
            times = (f"{own[each]['ms']:.3f} ({own[each]['ms'] / alone[each]['ms']:.2f}x)" for each in PHASES)
            kept = f"{own['kept_bytes'] / 2**20:.1f} ({own['kept_bytes'] / alone['kept_bytes']:.2f}x)"
            rows.append([f"{name}, {way}", *times, f"{flops / own['forward_backward']['ms'] / 1e9:.0f}", kept])
    return Table(f"A group of {ranks}, against `{ALONE}` on one rank's tokens", rows)


def _on_shared_gpu(runs: list[Record]) -> Table:
    rows = [
        [
            "take turns on the GPU" if run["in_turns"] else "keep to their rank's SMs",
            str(run["waves"]),
            *(with_spread(run[who], 2) for who in ("symmetric", ALONE)),
            f"{run['symmetric']['ms'] / run[ALONE]['ms']:.2f}x",
        ]
        for run in runs
    ]
    title = f"{runs[0]['ranks']} ranks as streams on one GPU, against `{ALONE}` on all their tokens, forward+backward"
    return Table(title, [["the GEMMs", "chunks", "symmetric ms (spread)", f"{ALONE} ms (spread)", "ratio"], *rows])


def _predicted(found: Record) -> Table:
    rows = [
        [
            name,
            f"{each['ms']:.2f}",
            f"{each['tflops']:.0f}",
            f"{each['hidden']:.0%}",
            f"{each['sent_bytes'] / each['least_bytes']:.3f}x",
        ]
        for name, each in ((name, found[name]) for name in ("forward", "backward"))
    ]
    kept = f"{found['kept_bytes'] / 2**20:.1f} MiB, {found['kept_bytes'] / found['kept_bytes_alone']:.2f}x `{ALONE}`'s"
    heading = ["", "ms", "TFLOP/s a GPU", "communication hidden", "bytes, over each dispatched token once each way"]
    return Table(f"Predicted for collectives on `{found['topology']}`, where a rank keeps {kept}", [heading, *rows])


def experts_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench experts` wrote."""
    shape, tables = result["shape"], []
    if records := result.get("on_ranks"):
        flops = 18 * shape["tokens"] * shape["top_k"] * shape["model_width"] * shape["expert_width"]
        tables.append(_on_ranks(records, result["ranks"], flops))
    if runs := result.get("on_shared_card"):
        tables.append(_on_shared_gpu(runs))
    if found := result.get("predicted"):
        tables.append(_predicted(found))
    return tables
