"""The plot: one update, done in several ways, against its limit."""

from pathlib import Path

import matplotlib
from matplotlib import pyplot

from bench.figures import Figure


def draw(figures: list[Figure], file: Path) -> None:
    shown = sorted((figure for figure in figures if figure.bar), key=lambda figure: -figure.value)
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "weightcast"})
    canvas, axes = pyplot.subplots(figsize=(8, 1 + 0.36 * len(shown)), layout="constrained")
    bars = axes.barh(
        [str(figure.bar) for figure in shown],
        [figure.value for figure in shown],
        color=["#9aa0a6" if figure.is_baseline else "#1a73e8" for figure in shown],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Time of an update, over a plain stream of one rank's shard")
    canvas.savefig(file, metadata={"Date": None, "Creator": None})
