"""The benchmark of ring attention as tables."""

from sparsemesh.tools.bench.report import OURS, PHASES, Record, Table, with_spread
from sparsemesh.tools.ring.bench import NO_SINKS, WHOLE

_FLOPS = {"forward": 1, "forward_backward": 3.5}


def _speed_row(name: str, workload: Record, phase: str) -> list[str]:
    ours, whole = (workload["implementations"][who] for who in (OURS, WHOLE))
    shape = workload["shape"]
    about = [name, phase.replace("_", "+"), f"{shape['documents']} (up to {shape['longest']:,})", whole["op"]]
    if phase not in ours:
        return [*about, "", ours["status"], "", "", ""]
    slowest, share = ours[phase], whole[phase]["ms"] / shape["ranks"]
    rate = workload["flops"] * _FLOPS[phase] / shape["ranks"] / slowest["ms"] / 1e9
    times = [f"{share:.2f}", with_spread(slowest, 2), f"{slowest['host_ms']:.2f}"]
    return [*about, *times, f"{rate:.0f}", f"{share / slowest['ms']:.1%}"]


def error_table(workload: Record) -> Table:
    """From a record with `shape` and `ratios`."""
    title = "The error against float64 at {ranks} ranks and {tokens:,} tokens, as a multiple of one device's"
    rows = [[name, *(f"{ratio:.2f}" for ratio in each)] for name, each in workload["ratios"].items()]
    heading = ["of", "over torch's op", "in the worst row", "over ours on one rank", "in the worst row"]
    return Table(title.format(**workload["shape"]), [heading, *rows])


def _sinks_table(found: Record) -> Table:
    rows = [["pass", "ms without sinks (spread)", "with them", "ratio"]]
    for phase in (phase for phase in PHASES if phase in found[OURS]):
        plain, ours = found[NO_SINKS][phase], found[OURS][phase]
        times = with_spread(plain, 2), with_spread(ours, 2), f"{ours['ms'] / plain['ms']:.3f}"
        rows.append([phase.replace("_", "+"), *times])
    return Table("What sinks cost one rank", rows)


def ring_tables(result: Record) -> list[Table]:
    """The tables of what `sparsemesh bench ring` wrote."""
    workloads = result["workloads"]
    rows = [_speed_row(name, each, phase) for name, each in workloads.items() if "flops" in each for phase in PHASES]
    heading = ["workload", "pass", "documents", "peer", "its ms / ranks", "slowest rank's ms (spread)", "host ms"]
    how = "in CUDA graphs" if result["graphs"] else "eagerly"
    title = (
        f"Each rank's whole schedule with its KV blocks already there, against one call on the whole sequence, {how}"
    )
    speed = [Table(title, [[*heading, "TFLOP/s", "share of the peer's rate"], *rows])] if rows else []
    sinks = [_sinks_table(found) for each in workloads.values() if NO_SINKS in (found := each["implementations"])]
    return [*speed, *sinks, *(error_table(each) for each in workloads.values() if "ratios" in each)]
