"""The charts in docs/images/."""

from pathlib import Path

from headlines import jobs_machine, whole_jobs
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from result_tables import read_result

from sparsemesh.core.atomic import replacing
from sparsemesh.tools.bench.report import OURS
from sparsemesh.tools.moe.bench import LIMIT
from sparsemesh.tools.moe.report import TITLES
from sparsemesh.tools.moe.workloads import TRAINING_SET

_LIGHT, _DARK, _OUR_LIGHT, _OUR_DARK = "#b9c2cc", "#52606d", "#f5a272", "#c2410c"


def _bars(groups: dict[str, dict[str, float]], series: dict[str, tuple[str, str]]) -> tuple[Figure, Axes]:
    """`series` gives the label and the colour for each key of the groups, which need not have them all."""
    figure = Figure(figsize=(8, 3.2), dpi=130, layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(series)
    for key, (label, color) in series.items():
        places, heights = [], []
        for at, group in enumerate(groups.values()):
            if key in group:
                order = [each for each in series if each in group]
                places.append(at + (order.index(key) - (len(order) - 1) / 2) * width)
                heights.append(group[key])
        axes.bar_label(axes.bar(places, heights, 0.95 * width, label=label, color=color), fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False, fontsize=9)
    return figure, axes


def _layer(phase: str) -> Figure:
    series = {
        OURS: (OURS, _OUR_DARK),
        "sonicmoe": ("SonicMoE", _DARK),
        "compiled": ("grouped_mm under torch.compile", _LIGHT),
    }
    workloads = read_result("moe-h100.json")["workloads"]
    runs = {name: workloads[name]["implementations"] for name in TRAINING_SET}
    ratios = {
        name: {who: run[who][phase]["ms"] / run[LIMIT][phase]["ms"] for who in series} for name, run in runs.items()
    }
    figure, axes = _bars(ratios, series)
    axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
    axes.set(title=f"{TITLES[phase]} of one MoE layer, measured on an H100 (lower is faster)")
    axes.set(ylabel="time / bare cuBLAS GEMMs")
    return figure


def _jobs() -> Figure:
    series = {
        "stock": ("stock", _LIGHT),
        "stock, compiled": ("stock, layers compiled", _DARK),
        OURS: (OURS, _OUR_LIGHT),
        f"{OURS}, compiled": (f"{OURS}, compile=True", _OUR_DARK),
    }
    figure, axes = _bars(whole_jobs(), series)
    axes.set(title=f"Qwen3-30B's shape, measured on an {jobs_machine()['device']} (higher is faster)")
    axes.set(ylabel="speed / stock's")
    return figure


def draw_charts(folder: Path) -> None:
    """Replace each."""
    figures = {"whole-jobs": _jobs()} | {f"moe-{phase.replace('_', '-')}": _layer(phase) for phase in TITLES}
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png") as file:
            figure.savefig(file, format="png")
