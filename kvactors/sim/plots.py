"""The page's plots as geometry. The template draws them as SVG, so the page needs no script."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvactors.sim.report import Percentiles, Report, Sample, Sweep

WIDTH, HEIGHT = 440, 220
LEFT, RIGHT, TOP, BOTTOM = 50, 422, 10, 180
Series = Mapping[str, Sequence[float]]


class Plot(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    limit: tuple[str, float] | None
    dots: bool


def sweep_plots(sweep: Sweep) -> list[Plot]:
    """Plots a sweep. Its numbers of users are evenly spaced, as they usually rise by factors."""
    runs = [run for run in sweep.runs if run.ttft and run.itl]
    if len(runs) < 2:
        return []
    goal = runs[0].load.goal

    def spread(measure: str, unit: float) -> Series:
        names = Percentiles.__struct_fields__
        return {name: [getattr(getattr(run, measure), name) / unit for run in runs] for name in names}

    def plot(title: str, series: Series, limit: tuple[str, float] | None = None) -> Plot:
        ticks = [(index + 0.5, f"{run.load.users:,}") for index, run in enumerate(runs)]
        return _plot(title, "users", [at for at, _ in ticks], ticks, len(runs), series, limit, dots=True)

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

    def plot(title: str, series: Series, limit: tuple[str, float] | None = None) -> Plot:
        times = [sample.time for sample in samples]
        return _plot(title, "seconds", times, _labelled(ticks), ticks[-1], series, limit, dots=False)

    def of(unit: int = 1, **fields: str) -> Series:
        return {label: [getattr(s, name) / unit for s in samples] for label, name in fields.items()}

    window = max(2.0, run.duration / 30)  # Prefill and decode take turns, which would show as noise.
    rates = [_rate(samples[: index + 1], window) for index in range(len(samples))]
    budget = sum(device.kv_budget for device in run.devices) / 2**20
    kv = of(2**20, device="kv_device", host="kv_host", disk="kv_disk")
    # A budget far above the use would flatten the lines.
    near = budget < 4 * max(max(values) for values in kv.values())
    return [
        plot("Users and their requests", of(present="users_active", running="running", queued="queued")),
        plot("Tokens a second", {"generated": rates}),
        plot("KV held, MiB", kv, ("device budget", budget) if near else None),
        plot("Memory, MiB", of(2**20, resident="memory")),
    ]


def _rate(samples: Sequence[Sample], window: float) -> float:
    now = samples[-1]
    then = next((s for s in reversed(samples) if s.time <= now.time - window), samples[0])
    return (now.tokens - then.tokens) / (now.time - then.time) if now.time > then.time else 0.0


def _plot(
    title: str,
    x_label: str,
    xs: Sequence[float],
    x_ticks: list[tuple[float, str]],
    x_end: float,
    series: Series,
    limit: tuple[str, float] | None,
    *,
    dots: bool,
) -> Plot:
    y_ticks = _ticks(max(limit[1] if limit else 0, *(max(values) for values in series.values())))
    x, y = _scale(x_end, LEFT, RIGHT), _scale(y_ticks[-1], BOTTOM, TOP)
    return Plot(
        title,
        x_label,
        [(x(at), label) for at, label in x_ticks],
        [(y(at), label) for at, label in _labelled(y_ticks)],
        {name: [(x(a), y(b)) for a, b in zip(xs, values, strict=True)] for name, values in series.items()},
        limit and (limit[0], y(limit[1])),
        dots,
    )


def _scale(end: float, low: int, high: int) -> Callable[[float], float]:
    return lambda value: round(low + (high - low) * value / end, 1)


def _ticks(top: float) -> list[float]:
    """Returns round values from 0 to `top` or a little more."""
    top = top or 1
    power = 10.0 ** math.floor(math.log10(top / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= top * (1 - 1e-9))
    return [step * index for index in range(math.ceil(top / step) + 1)]


def _labelled(ticks: list[float]) -> list[tuple[float, str]]:
    return [(tick, f"{tick:,g}") for tick in ticks]
