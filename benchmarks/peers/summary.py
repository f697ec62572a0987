"""Reduces the rounds to medians, and compares kvactors with each peer."""

from dataclasses import dataclass
from statistics import median

from .models import MODELS
from .results import Results
from .targets import COMPARISONS, INT8, OVER_UNDRAFTED, Comparison
from .workloads import WORKLOADS, Workload

LOOPING = 0.3
"""A reply in which more than this share of four-token runs are repeats counts as a loop."""


@dataclass(frozen=True)
class Figure:
    """One quantity over the rounds and laps."""

    values: list[float]

    @property
    def median(self) -> float:
        return median(self.values)

    @property
    def spread(self) -> float:
        """Half the range, as a share of the median."""
        return (max(self.values) - min(self.values)) / 2 / self.median


@dataclass(frozen=True)
class Row:
    workload: Workload
    model: str
    comparison: Comparison
    plain: dict[str, Figure]
    """By runtime, without speculation."""
    speculating: dict[str, Figure]
    looping: list[str]
    """The runtimes that gave a looping reply."""

    @property
    def label(self) -> str:
        width = "" if self.comparison == INT8 else f", {self.comparison.name}"
        return f"{self.workload.name}, {self.model}{width}"

    @property
    def target(self) -> float | None:
        return self.comparison.targets[self.model][self.workload.name]

    def ratio(self, *, undrafted: bool = False) -> float | None:
        """How many times faster kvactors is, by medians, than the best peer with or without speculation."""
        ours = (self.speculating if self.workload.speculative else self.plain).get(self.comparison.ours)
        modes = [self.plain] if undrafted else [self.plain, self.speculating]
        theirs = [self._speed(mode[peer]) for mode in modes for peer in self.comparison.peers if peer in mode]
        return self._speed(ours) / max(theirs) if ours and theirs else None

    def standings(self) -> list[tuple[float, float | None]]:
        """Each ratio with its target. A draft model's row has a second, over the peers without theirs."""
        found = [(self.ratio(), self.target)]
        if self.workload.speculative and MODELS[self.model].draft:
            found.append((self.ratio(undrafted=True), OVER_UNDRAFTED))
        return [(ratio, target) for ratio, target in found if ratio]

    def _speed(self, figure: Figure) -> float:
        return figure.median if self.workload.unit == "tok/s" else 1 / figure.median


def summarise(results: Results) -> list[Row]:
    rows = []
    for comparison, model in ((each, model) for each in COMPARISONS for model in each.targets):
        processes = [p for p in results.processes if p.model == model and p.runtime in comparison.runtimes]
        for name in comparison.targets[model]:
            row = Row(WORKLOADS[name], model, comparison, {}, {}, [])
            for process in processes:
                if measurement := process.measurements.get(name):
                    figures = row.speculating if process.speculate else row.plain
                    figures.setdefault(process.runtime, Figure([])).values.extend(measurement.values)
                    if (measurement.repetition or 0) > LOOPING and process.runtime not in row.looping:
                        row.looping.append(process.runtime)
            if row.plain or row.speculating:
                rows.append(row)
    return rows


def missed_targets(results: Results) -> list[str]:
    """The targets are for CPUs with VNNI, so no other can miss one."""
    return [
        f"{row.label}: {ratio:.2f}x, for a target of {target}x"
        for row in summarise(results)
        for ratio, target in row.standings()
        if target and ratio < target and "vnni" in results.machine
    ]


def number(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
