"""A sweep in words and tables, the same for the terminal and for the page."""

from collections.abc import Callable
from typing import NamedTuple

from kvactors.sim.report import Percentiles, Report, Sweep


class Table(NamedTuple):
    head: list[str]
    rows: list[list[str]]


def seconds(value: float) -> str:
    if value >= 1:
        return f"{value:,.{2 if value < 10 else 1}f} s"
    return f"{value * 1000:.1f} ms" if value < 0.01 else f"{value * 1000:.0f} ms"


def size(value: float) -> str:
    if value >= 2**30:
        return f"{value / 2**30:.2f} GiB"
    return f"{value / 2**20:.{0 if value >= 10 * 2**20 or not value else 1}f} MiB"


def users(count: int) -> str:
    return f"{count:,} user{'s' * (count != 1)}"


def given(value: float) -> str:
    """Spells a number that the user chose, rounding only the error of turning it into ms or percent."""
    return f"{value:.15g}"


def goal(sweep: Sweep) -> str:
    goal = sweep.runs[0].load.goal
    ttft, itl = (f"{given(at)} s" if at >= 1 else f"{given(at * 1000)} ms" for at in (goal.ttft, goal.itl))
    return (
        f"{given(goal.share * 100)}% of requests get a first token within {ttft}, "
        f"then one every {itl} on average."
    )


def setting(sweep: Sweep) -> str:
    """Says when and where the sweep ran."""
    run = sweep.runs[0]
    return f"Run on {run.started:%Y-%m-%d at %H:%M %z}, from {run.machine}." if run.started else ""


def verdict(sweep: Sweep) -> str:
    """Says how many users the machine held, counting only those who were present at once."""
    missed = next((run for run in sweep.runs if not run.held), None)
    holds = f"Holds {users(sweep.capacity)}"
    if missed is None:
        if (tried := sweep.runs[-1].load.users) > sweep.capacity:
            return f"{holds}. Of the {tried:,} who came, no more were present at once."
        return f"{holds}, the most that were tried."
    shortfall = f"{_share(missed.good_share)} of requests met the goal"
    count, together = missed.load.users, missed.peak_users
    crowd = f" (at most {together:,} at once)" if together < count else ""
    if sweep.capacity:
        return f"{holds}. With {count:,}{crowd}, {shortfall}."
    return f"Does not hold {users(count)}{crowd}: {shortfall}."


def figures(sweep: Sweep) -> Table:
    """Returns the table of figures, with a column for each run."""
    rows = [[label, *(show(run) for run in sweep.runs)] for label, show in _FIGURES]
    return Table(["", *(users(run.load.users) for run in sweep.runs)], rows)


def devices(sweep: Sweep) -> Table:
    rows = [
        [
            f"{device.name} ({device.engine})",
            f"{run.load.users:,}",
            f"{min(1.0, device.busy_seconds / run.duration):.0%}",
            f"{device.generated_tokens:,}",
            f"{size(device.peak_kv_device)} of {size(device.kv_budget)}",
            size(device.peak_kv_host),
            size(device.peak_kv_disk),
        ]
        for run in sweep.runs
        for device in run.devices
    ]
    return Table(["Device", "Users", "Busy", "Tokens", "Peak KV", "In host", "On disk"], rows)


def errors(sweep: Sweep) -> list[str]:
    found = [
        f"With {users(run.load.users)}, {count:,} failed like this. {example}"
        for run in sweep.runs
        for example, count in run.errors.items()
    ]
    if sweep.unfinished:
        found.append(f"The sweep was cut short. Not measured: {', '.join(map(users, sweep.unfinished))}.")
    return found


def _share(value: float) -> str:
    """Spells a share rounded down, so that a near miss does not read as a hit."""
    return f"{int(value * 1000 + 1e-9) / 10:g}%"


def _percentile(measure: str, name: str) -> Callable[[Report], str]:
    return lambda run: seconds(getattr(values, name)) if (values := getattr(run, measure)) else "-"


_FIGURES: list[tuple[str, Callable[[Report], str]]] = [
    ("Users finished", lambda run: f"{run.users_finished:,}"),
    ("Most at once", lambda run: f"{run.peak_users:,}"),
    ("Requests", lambda run: f"{run.requests:,}"),
    ("Failed", lambda run: f"{sum(run.errors.values()):,}"),
    ("Duration", lambda run: seconds(run.duration)),
    *(
        (f"{label}, {name}", _percentile(measure, name))
        for label, measure in (("First token", "ttft"), ("Between tokens", "itl"))
        for name in Percentiles.__struct_fields__
    ),
    ("Tokens/s", lambda run: f"{run.tokens_per_second:,.1f}"),
    ("Requests/s", lambda run: f"{run.requests_per_second:,.2f}"),
    ("Goodput, requests/s", lambda run: f"{run.goodput:,.2f}"),
    ("Met the goal", lambda run: _share(run.good_share)),
    ("Cache hit rate", lambda run: _share(run.cache_hit_rate)),
    ("Peak memory", lambda run: size(run.peak_memory)),
]
