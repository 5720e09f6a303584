"""Draws a benchmark's speed-ups: a line for each layer, a panel for each dtype and peer."""

import itertools
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from jaxconv._tools.bench.report import Report, Row, speedup

_MARKERS = {
    "forward": "o",
    "backward_data": "s",
    "backward_weight": "^",
    "inference": "D",
    "training": "X",
}


@matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False})  # Names stay text.
def draw(report: Report, path: Path) -> None:
    names = list(dict.fromkeys(row["name"] for row in report.rows))
    panels = list(itertools.product(report.dtypes, report.peers))
    if not names or not panels:
        raise ValueError(f"--chart {path} needs a run with at least one row and one peer")
    figure = Figure((2 + 3.5 * len(panels), 2 + 0.2 * len(names)), layout="constrained")
    row_of_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (dtype, peer) in zip(row_of_axes, panels, strict=True):
        _draw_panel(axes, [row for row in report.rows if row["dtype"] == dtype], peer, names)
        axes.set_xlabel(f"speed-up over {peer}, {dtype}")
    row_of_axes[0].set_yticks(range(len(names)), names)
    row_of_axes[0].set_ylim(len(names) - 0.5, -0.5)
    handles, labels = row_of_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(textwrap.fill(f"jaxconv on {report.machine}", 20 + 30 * len(panels)))
    figure.savefig(path)


def _draw_panel(axes: Axes, rows: list[Row], peer: str, names: list[str]) -> None:
    ratios = [1.0]
    for index, (operation, marker) in enumerate(_MARKERS.items()):
        points = {
            names.index(row["name"]): ratio
            for row in rows
            if row["operation"] == operation and (ratio := speedup(row, peer))
        }
        if points:
            across, label = list(points.values()), operation.replace("_", " ")
            axes.scatter(
                across, list(points), 22, f"C{index}", marker=marker, label=label, zorder=2
            )
            ratios += across
    low, high = min(ratios) / 1.5, max(ratios) * 1.5
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    axes.axvspan(low, 1, color="0.92", zorder=0)  # Where the peer wins.
    axes.axvline(1, color="0.3", linewidth=1, zorder=1)
    axes.xaxis.set_major_locator(LogLocator(2 if high / low < 200 else 10))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda ratio, _: f"{ratio:g}" if ratio >= 0.5 else f"1/{1 / ratio:g}")
    )
    axes.set_axisbelow(True)
    axes.grid(linewidth=0.3)
