"""The loss curves of a trial."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sparsemesh.core.atomic import replacing


def plot_losses(losses: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    """Draw the first curve wide and pale, and the second on top of it, since they should coincide."""
    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for (name, curve), width, color in zip(losses.items(), (4.5, 1.2), ("#b9c2cc", "#c2410c"), strict=True):
        axes.plot(range(1, len(curve) + 1), curve, label=name, color=color, linewidth=width, marker=".", ms=1.5 * width)
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:])
