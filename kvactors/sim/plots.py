"""The page's plots as geometry. The template draws them as SVG, so the page needs no script."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvactors.sim.report import Percentiles, Report, Sweep

WIDTH, HEIGHT = 440, 220
LEFT, RIGHT, TOP, BOTTOM = 50, 422, 10, 180
Series = Mapping[str, Sequence[float]]
Limit = tuple[str, float] | None
"""A dashed line's name and height."""


class Plot(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    limit: Limit
    dots: bool


class _Axis(NamedTuple):
    """The x axis that several plots share. It runs from 0 to `end`, and each series has a value at `xs`."""

    label: str
    xs: Sequence[float]
    ticks: list[tuple[float, str]]
    end: float
    dots: bool = False

    def plot(self, title: str, series: Series, limit: Limit = None) -> Plot:
        y_ticks = _ticks(max(limit[1] if limit else 0, *map(max, series.values())))
        x, y = _scale(self.end, LEFT, RIGHT), _scale(y_ticks[-1][0], BOTTOM, TOP)
        return Plot(
            title,
            self.label,
            [(x(at), label) for at, label in self.ticks],
            [(y(at), label) for at, label in y_ticks],
            {name: [(x(a), y(b)) for a, b in zip(self.xs, ys, strict=True)] for name, ys in series.items()},
            limit and (limit[0], y(limit[1])),
            self.dots,
        )


def sweep_plots(sweep: Sweep) -> list[Plot]:
    """Plots a sweep. Its numbers of users are evenly spaced, as they usually rise by factors."""
    runs = [run for run in sweep.runs if run.ttft and run.itl]
    if len(runs) < 2:
        return []
    goal = runs[0].load.goal

    def spread(measure: str, unit: float) -> Series:
        names = Percentiles.__struct_fields__
        return {name: [getattr(getattr(run, measure), name) / unit for run in runs] for name in names}

    ticks = [(index + 0.5, f"{run.load.users:,}") for index, run in enumerate(runs)]
    plot = _Axis("users", [at for at, _ in ticks], ticks, len(runs), dots=True).plot
    rates = {
        "all": [run.requests_per_second for run in runs],
        "within the goal": [run.goodput for run in runs],
    }
    return [
        plot("Time to first token, s", spread("ttft", 1), ("goal", goal.ttft)),
        plot("Time between tokens, ms", spread("itl", 1e-3), ("goal, for the mean", goal.itl * 1e3)),
        plot("Tokens a second", {"generated": [run.tokens_per_second for run in runs]}),
        plot("Requests a second", rates),
    ]


def run_plots(run: Report) -> list[Plot]:
    samples, ticks = run.timeline, _ticks(run.duration)
    times, tokens = np.array([(sample.time, sample.tokens) for sample in samples]).T
    plot = _Axis("seconds", times.tolist(), ticks, ticks[-1][0]).plot

    def of(unit: int = 1, **fields: str) -> Series:
        return {label: [getattr(s, name) / unit for s in samples] for label, name in fields.items()}

    # A rate is taken over a window, as prefill and decode alternate, which would show as noise.
    since = np.maximum(times - max(2.0, run.duration / 30), 0)
    rates = (tokens - np.interp(since, times, tokens)) / (times - since)
    budget = sum(device.kv_budget for device in run.devices) / 2**20
    kv = of(2**20, device="kv_device", host="kv_host", disk="kv_disk")
    # A budget far above the use would flatten the lines.
    near = budget < 4 * max(map(max, kv.values()))
    return [
        plot("Users and their requests", of(present="users_active", running="running", queued="queued")),
        plot("Tokens a second", {"generated": rates.tolist()}),
        plot("KV held, MiB", kv, ("device budget", budget) if near else None),
        plot("Memory, MiB", of(2**20, resident="memory")),
    ]


def _scale(end: float, low: int, high: int) -> Callable[[float], float]:
    return lambda value: round(low + (high - low) * value / end, 1)


def _ticks(top: float) -> list[tuple[float, str]]:
    """Returns round values from 0 to `top` or a little more, each with its label."""
    top = top or 1
    power = 10.0 ** math.floor(math.log10(top / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= top * (1 - 1e-9))
    return [(step * index, f"{step * index:,g}") for index in range(math.ceil(top / step) + 1)]
