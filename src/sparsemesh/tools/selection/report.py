"""The selector's benchmark as tables."""

from statistics import geometric_mean

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.tools.bench.report import OURS, Record, Table, time_cell
from sparsemesh.tools.selection.bench import CUB, PORTABLE, TOP_K, TORCH

# FlashInfer 0.7.8 with exact ties, from another run on an H100. This is the one workload on which it beat CUB.
_FLASHINFER_MS = {(TYPICAL_GPUS["sm_90"].name, "4096x32768"): 0.890}


def _against_peers(workloads: Record, gpu: str) -> Table:
    rows, ratios = [["workload", "k", "config", OURS, CUB, TORCH, "best exact peer over ours"]], []
    for name, workload in workloads.items():
        run, verdict = workload["implementations"], ""
        if "time" in run[OURS] and "time" in run[CUB]:
            cub = run[CUB]["time"]["ms"]
            best = min(cub, _FLASHINFER_MS.get((gpu, name), cub))
            ratios.append(best / run[OURS]["time"]["ms"])
            verdict = f"{ratios[-1]:.2f}" + (f" (FlashInfer: {1e3 * best:.0f}, from another run)" if best < cub else "")
        times = [time_cell(run[each], 1, 1e3) for each in (OURS, CUB, TORCH)]
        rows.append([name, str(workload["shape"]["k"]), workload["config"] or "", *times, verdict])
    if len(ratios) == len(TOP_K):
        rows.append(["geometric mean", *[""] * 5, f"{geometric_mean(ratios):.2f}"])
    return Table("select_topk, median microseconds (spread); under 1, we lose", rows)


def _portable(workloads: Record) -> Table:
    """It has no row for a run in which the portable selector was not forced."""
    rows, ratios = [["workload", "k", "config", PORTABLE, TORCH, f"{TORCH} over {PORTABLE}"]], []
    for name, workload in workloads.items():
        if config := workload.get("portable_config"):
            ours, peer = (workload["implementations"][each] for each in (PORTABLE, TORCH))
            verdict = ""
            if "time" in ours and "time" in peer:
                ratios.append(peer["time"]["ms"] / ours["time"]["ms"])
                verdict = f"{ratios[-1]:.2f}"
            times = [time_cell(each, 1, 1e3) for each in (ours, peer)]
            rows.append([name, str(workload["shape"]["k"]), config, *times, verdict])
    if len(ratios) == len(TOP_K):
        rows.append(["geometric mean", *[""] * 4, f"{geometric_mean(ratios):.2f}"])
    return Table("select_topk on the portable kernels, median microseconds (spread); under 1, we lose", rows)


def select_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench select` wrote."""
    top = {name: workload for name, workload in result["workloads"].items() if not workload["shape"]["pool"]}
    pools = [
        [name, workload["config"] or "", time_cell(workload["implementations"][OURS], 1, 1e3)]
        for name, workload in result["workloads"].items()
        if name not in top
    ]
    title = "select_pools, 512 of 262,144 pools of 4, median microseconds (spread)"
    found = (
        _against_peers(top, result["machine"]["device"]),
        _portable(top),
        Table(title, [["workload", "config", OURS], *pools]),
    )
    return [table for table in found if len(table.rows) > 1]
