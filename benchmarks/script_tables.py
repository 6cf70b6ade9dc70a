"""The tables of the trial, and of the scripts that time the MoE layer."""

from collections.abc import Iterable
from statistics import geometric_mean

from sparsemesh.tools.bench.report import OURS, PHASES, Record, Table


def _trial_table(result: Record) -> Table:
    plan, verdict = result["plan"], result["verdict"]
    title = (
        f"`{plan['model']}` in {plan['dtype']}, {plan['steps']} steps of {plan['batch_size']} x {plan['seq_len']} with "
        f"{plan['optimizer']}. The losses were at most {verdict['largest_gap']:.1g} apart"
    )
    rows = [
        [
            run["code_path"],
            f"{run['losses'][0]:.4f}",
            f"{run['losses'][-1]:.4f}",
            f"{run['tokens_per_second']:,.1f}",
            f"{run['peak_bytes'] / 2**30:.1f}",
        ]
        for run in result["runs"].values()
    ]
    return Table(title, [["code path", "first loss", "last loss", "tokens/s", "peak GiB"], *rows])


def _tuning_tables(result: Record) -> list[Table]:
    first, tuning = result["first_step_seconds"], result["tuning"]
    costs = [
        ["what", "seconds"],
        ["First forward+backward of a process, empty compile cache", f"{first['cold']:.1f}"],
        ["The same, with the cache that this left", f"{first['warm']:.1f}"],
        [
            "torch's own imports, at the first `backward(gradient)` of anything",
            f"{first['torch_explicit_gradient']:.1f}",
        ],
        [f"`sparsemesh tune --shape {tuning['shape']}`, empty compile cache", f"{tuning['seconds']:.0f}"],
    ]
    layers = result["unseen"]

    def cell(cases: list[Record]) -> str:
        ratios = (geometric_mean(case[way]["ms"] / case["tuned"]["ms"] for case in cases) for way in ("lookup", "rule"))
        return " / ".join(f"{ratio:.3f}" for ratio in ratios)

    counts = list(next(iter(layers.values())))
    rows = [[name, *(cell([cases[n]]) for n in counts), cell(list(cases.values()))] for name, cases in layers.items()]
    columns = [[cases[n] for cases in layers.values()] for n in counts]
    rows.append(["geometric mean", *map(cell, columns), cell([case for column in columns for case in column])])
    title = "Forward+backward on layers that the table lacks, as a multiple of the tuned time: lookup / heuristic"
    heading = ["H,I,E,K", *(f"T = {n}" for n in counts), "geometric mean"]
    return [Table(f"Waiting, on {result['cores']} CPU cores", costs), Table(title, [heading, *rows])]


def _kernel_tables(result: Record) -> list[Table]:
    workloads, rates = result["workloads"], result["per_microsecond"]
    steps = list(next(iter(workloads.values()))[OURS])

    def cell(found: Record, who: str, step: str) -> str:
        time, floor = found[who][step], found["floor"].get(step)
        return f"{time:.0f} ({time / sum(found[who].values()):.0%})" + (f" {time / floor:.2f}x" if floor else "")

    def table(title: str, rows: Iterable[list[str]]) -> Table:
        return Table(title, [["step", *workloads], *rows])

    floors = [[step, *(f"{found['floor'][step]:.0f}" for found in workloads.values())] for step in steps[:-1]]
    return [
        *(
            table(
                f"{who}: µs (share of the whole), and times the floor",
                ([step, *(cell(found, who, step) for found in workloads.values())] for step in steps),
            )
            for who in (OURS, "sonicmoe")
        ),
        table(f"The floors in µs, at {rates['flops'] / 1e6:.0f} TFLOP/s and {rates['bytes'] / 1e6:.2f} TB/s", floors),
    ]


def _scaling_table(result: Record) -> Table:
    few, many = result["runs"]
    rows = [[f"{run['tokens']:,}", f"{run['ms']:.2f}", f"{run['peak_bytes'] / 2**20:.0f}"] for run in (few, many)]
    ratios = ["ratio", *(f"{many[key] / few[key]:.2f}" for key in ("ms", "peak_bytes"))]
    return Table("Forward+backward", [["tokens", "median ms", "peak MiB"], *rows, ratios])


def _against_commit_table(result: Record) -> Table:
    def cell(records: Record, kernels: str, phase: str) -> str:
        if phase not in records["now"]:
            return ""
        now, earlier = (records[name + kernels][phase]["ms"] for name in ("now", "earlier"))
        return f"{now:.3f} ({now / earlier - 1:+.1%})"

    columns = [(kernels, phase) for kernels in ("", ", Triton") for phase in PHASES]
    rows = [
        [name, *(cell(row["implementations"], *each) for each in columns)] for name, row in result["workloads"].items()
    ]
    heading = ["workload", *(phase.replace("_", "+") + kernels for kernels, phase in columns)]
    return Table(f"Median ms, and the change since commit `{result['earlier']}`", [heading, *rows])


def _launches_table(result: Record) -> Table:
    rows = []
    for name, key in ((f"commit `{result['earlier']}`", "earlier"), ("now", "now")):
        counts = result["launches"][key]
        transfers = sum(count for kernel, count in counts.items() if "nccl" in kernel)
        rows.append([name, str(sum(counts.values())), str(transfers)])
    title = f"Kernels, copies and fills in forward+backward on collectives, for one of {result['ranks']} ranks"
    return Table(title, [["", "launches", "of them NCCL's"], *rows])


def versions_table(new: Record, old: Record) -> Table:
    """Two results of `sparsemesh bench moe`, under different versions of Triton."""

    def column(phase: str) -> list[str]:
        runs = ([result["workloads"][name]["implementations"][OURS] for result in (old, new)] for name in names)
        pairs = [[run[phase]["ms"] for run in both if phase in run] for both in runs]
        cells = [f"{pair[0]:.3f} → {pair[1]:.3f} ({pair[1] / pair[0] - 1:+.1%})" if pair else "" for pair in pairs]
        return [*cells, f"{geometric_mean(pair[1] / pair[0] for pair in pairs if pair) - 1:+.1%}"]

    names = list(new["workloads"])
    rows = map(list, zip([*names, "geometric mean"], column("forward_backward"), column("forward"), strict=True))
    title = f"Median ms under Triton {old['machine']['triton']}, and then under {new['machine']['triton']}"
    return Table(title, [["workload", "forward+backward", "forward"], *rows])


TABLES = {
    "trial": lambda result: [_trial_table(result)],
    "tuning": _tuning_tables,
    "kernels": _kernel_tables,
    "against-commit": lambda result: [_against_commit_table(result)],
    "launches": lambda result: [_launches_table(result)],
    "scaling": lambda result: [_scaling_table(result)],
}
