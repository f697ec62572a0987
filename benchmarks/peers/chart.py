"""The results as a chart: a panel for each workload, with bars in its own unit that start at zero."""

from math import ceil
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from .results import Results
from .summary import Row, number, summarise

COLOURS = {
    "kvactors": "#0072b2",
    "kvactors-stateful": "#8ec9ee",
    "genai": "#e69f00",
    "llama.cpp": "#8c8c8c",
    "kvactors-int4": "#0072b2",
    "kvactors-Q4_K_M": "#0072b2",
    "genai-int4": "#e69f00",
    "llama.cpp-Q4_0": "#8c8c8c",
    "llama.cpp-Q4_K_M": "#bdbdbd",
}
LEAST_BARS = 4
"""A panel with fewer leaves their space empty, so that bars are equally thick."""
COLUMNS = 3


def draw(results: Results, path: Path) -> None:
    rows = summarise(results)
    columns = min(COLUMNS, len(rows))
    lines = ceil(len(rows) / columns)
    canvas = Canvas(figsize=(4.5 * columns, 1.45 * lines + 0.5), layout="constrained")
    for index, row in enumerate(rows):
        _panel(canvas.add_subplot(lines, columns, index + 1), row)
    canvas.suptitle(
        f"Medians, with whiskers over the range. {results.threads} threads on {results.machine}",
        fontsize=9,
        wrap=True,
    )
    # Without a fixed salt and with a date, the same results would give a different SVG each time.
    with matplotlib.rc_context({"svg.hashsalt": "peers"}):
        canvas.savefig(path, dpi=110, metadata={"Date": None})


def _panel(axes: Axes, row: Row) -> None:
    bars = [
        (f"{runtime}{suffix}", colour, alpha, figures[runtime])
        for runtime, colour in COLOURS.items()
        for figures, suffix, alpha in (
            (row.speculating, " + drafts", 1.0),
            (row.plain, "", 0.5 if runtime in row.speculating else 1.0),
        )
        if runtime in figures
    ]
    for y, (_, colour, alpha, figure) in enumerate(bars):
        low, high = min(figure.values), max(figure.values)
        axes.barh(y, figure.median, height=0.75, color=colour, alpha=alpha)
        axes.hlines(y, low, high, color="black", linewidth=1)
        axes.annotate(
            number(figure.median), (high, y), (4, 0), textcoords="offset points", va="center", fontsize=8
        )
    unit = row.workload.unit
    better = "higher" if unit == "tok/s" else "lower"
    axes.set_title(row.label, loc="left", fontsize=9, fontweight="bold")
    axes.set_title(f"{unit}, {better} is better", loc="right", fontsize=7, color="#555555")
    axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
    axes.set_ylim(max(len(bars), LEAST_BARS) - 0.5, -0.5)
    axes.set_xlim(0, 1.2 * max(max(figure.values) for *_, figure in bars))
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
