"""A picture of a run: the mesh with its links' loads, and the ranks' timelines."""

import os
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from sparsemesh.core import extras
from sparsemesh.core.atomic import replacing
from sparsemesh.sim.mesh.units import TIME
from sparsemesh.sim.report.layout import lay_out
from sparsemesh.sim.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DRAWN = 128
_COLORS = {"compute": "#52606d", "memory": "#2f9e8f", "communication": "#c2410c"}
_COLUMNS = 4000
"""Ops that are closer than this share of the run are drawn as one."""


def _draw_mesh(axes: "Axes", result: Result, ranks: list[int]) -> None:
    from matplotlib.colors import Normalize

    points = lay_out(result.topology, max(ranks) + 1)
    loads = [load for load in result.link_load[::-1] if load.link.source in points and load.link.target in points]
    if loads:
        starts, ends = np.array([(points[load.link.source], points[load.link.target]) for load in loads]).T
        heading = (ends - starts) / np.maximum(abs(ends - starts), 1e-9)
        # Each direction keeps to its own side of the wire, and stops short of the circles.
        starts, steps = starts + heading * (0.25 - 0.06j), ends - starts - heading * 0.5
        used = [100 * load.utilization for load in loads]
        arrows = axes.quiver(
            starts.real, starts.imag, steps.real, steps.imag, used, angles="xy", scale_units="xy", scale=1, units="xy",
            width=0.045, headlength=3.5, headaxislength=3.2, cmap="viridis_r", norm=Normalize(0, max(used)),
        )  # fmt: skip
        axes.figure.colorbar(arrows, ax=axes, location="bottom", shrink=0.6, label="use of the link, in %")
    size = min(420, 11000 / len(points))
    for name, point in points.items():
        is_device = isinstance(name, int)
        face = "#e4e7eb" if name in ranks else "white" if is_device else "#1f2933"
        area, marker = (size, "o") if is_device else (size / 2, "s")
        axes.scatter(point.real, point.imag, s=area, c=face, marker=marker, edgecolors="#7b8794", zorder=3)
        if is_device and len(points) < 80:
            points_high = min(9, size / 30 + 2)
            axes.text(point.real, point.imag, str(name), ha="center", va="center_baseline", size=points_high, zorder=4)
    axes.set(aspect="equal", title="Devices, switches (squares) and links")
    axes.margins(0.08)
    axes.axis("off")


def _draw_timelines(axes: "Axes", result: Result, ranks: list[int]) -> None:
    from matplotlib.patches import Patch

    unit = TIME.show(result.seconds).split()[1]
    spans: dict[tuple[int, str], list[list[float]]] = defaultdict(list)
    for op in result.op_log:
        row = spans[op.rank, op.kind]
        if row and op.start <= row[-1][1] + result.seconds / _COLUMNS:
            row[-1][1] = max(row[-1][1], op.end)
        else:
            row.append([op.start, op.end])
    kinds = [kind for kind in _COLORS if any(kind == used for _, used in spans)]
    for place, rank in enumerate(ranks):
        for band, kind in enumerate(kinds):
            bars = [
                (start / TIME.written[unit], (end - start) / TIME.written[unit]) for start, end in spans[rank, kind]
            ]
            axes.broken_barh(bars, (place - 0.4 + 0.8 * band / len(kinds), 0.8 / len(kinds)), facecolor=_COLORS[kind])
    every = -(-len(ranks) // 32)
    axes.set_yticks(range(0, len(ranks), every), map(str, ranks[::every]))
    axes.set(xlabel=f"predicted time, in {unit}", ylabel="rank", ylim=(len(ranks) - 0.5, -0.5))
    axes.set_xlim(0, result.seconds / TIME.written[unit] or 1)
    axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=_COLORS[kind], label=kind) for kind in kinds]
    axes.legend(handles=legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def plot(result: Result, path: str | os.PathLike[str]) -> None:
    """Draw the first 128 ranks, to a file whose ending says its format. This needs the extra `plot`."""
    extras.require("plot")
    from matplotlib.figure import Figure

    active = sorted({op.rank for op in result.op_log}) or list(range(len(result.peak_memory)))
    ranks = active[:MOST_DRAWN]
    figure = Figure(figsize=(13, 5.5), dpi=110, layout="constrained")
    mesh, timelines = figure.subplots(1, 2)
    _draw_mesh(mesh, result, ranks)
    _draw_timelines(timelines, result, ranks)
    cut = f", the first {len(ranks)} of {len(active)} ranks" if ranks != active else ""
    figure.suptitle(f"{result.topology.name}{cut}: {TIME.show(result.seconds)} predicted", parse_math=False)
    ending = os.path.splitext(path)[1][1:]
    with replacing(path if ending else f"{os.fspath(path)}.png") as file:
        figure.savefig(file, format=ending or "png")
