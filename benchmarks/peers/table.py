"""The results as Markdown."""

from collections.abc import Iterable, Sequence
from itertools import product

from .models import MODELS
from .results import Results
from .runtimes import RUNTIMES
from .summary import Figure, Row, missed_targets, number, summarise
from .targets import COMPARISONS, Comparison

MISSING = "-"
BUSY = 0.1
"""CPUs of other load that spoil a timing. llama.cpp's threads spin, so it can lose most of its speed."""


def render(results: Results) -> str:
    rows = summarise(results)
    sections = [
        f"{results.machine}. Threads: {results.threads}.",
        *(f"**Failed:** {failure}" for failure in results.failures),
        *(f"**Missed:** {miss}" for miss in missed_targets(results)),
        *(
            f"**Disturbed:** round {p.round}, {p.model}, {p.runtime} ({', '.join(p.measurements)}): "
            f"other work took {p.other_load:.2f} CPUs."
            for p in results.processes
            if p.other_load > BUSY
        ),
        _table(
            ["Model", "Runtime", "Weights (MB)", "Positions", "Mean KL", "99th percentile", "Same top token"],
            _accuracy(results),
            "KL divergence from the f32 model, in nats, ± the standard error.",
        ),
        *(_speeds(comparison, rows) for comparison in COMPARISONS),
        *(
            f"**{row.label}: a reply from {' and '.join(row.looping)} loops**, which favours speculation."
            for row in rows
            if row.looping
        ),
        _costs(results, rows),
        _table(["Workload", "Definition"], {(r.workload.name, r.workload.definition): 0 for r in rows}),
        results.prompts and f"Questions for chat: {results.prompts}.",
        _table(["Runtime", "Settings"], _settings(results)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _accuracy(results: Results) -> Iterable[list[str]]:
    for model, runtime in product(MODELS, RUNTIMES):
        if found := results.accuracy.get(model, {}).get(runtime):
            yield [
                model,
                runtime,
                number(results.weight_bytes[model][runtime] / 1e6),
                f"{found.positions:,}",
                f"{found.mean:.4f} ±{found.error:.4f}",
                f"{found.percentile_99:.3f}",
                f"{found.same_top:.1%}",
            ]


def _speeds(comparison: Comparison, rows: list[Row]) -> str:
    return _table(
        ["Workload", "Unit", "Runs", *comparison.runtimes, "Over the best", "Target"],
        (_speed(row) for row in rows if row.comparison == comparison),
        f"{comparison.name}: each figure is the median of its runs ± half the range. "
        "A ratio above 1 means that kvactors is faster.",
    )


def _speed(row: Row) -> list[str]:
    runs = min(len(figure.values) for figure in (*row.plain.values(), *row.speculating.values()))
    cells = [_cell(row, runtime) for runtime in row.comparison.runtimes]
    ratios = "; ".join(f"{number(ratio)}x" for ratio, _ in row.standings())
    targets = "; ".join(f"{target}x" for _, target in row.standings() if target)
    return [row.label, row.workload.unit, str(runs), *cells, ratios or MISSING, targets or MISSING]


def _cell(row: Row, runtime: str) -> str:
    plain = _figure(row.plain.get(runtime))
    return f"on {_figure(row.speculating[runtime])}, off {plain}" if runtime in row.speculating else plain


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return MISSING
    return number(figure.median) + (f" ±{figure.spread:.0%}" if len(figure.values) > 1 else "")


def _costs(results: Results, rows: list[Row]) -> str:
    solo = {(r.model, name): f for r in rows if r.workload.name == "solo" for name, f in r.plain.items()}
    lines = []
    for model, runtime in product(MODELS, RUNTIMES):
        processes = [p for p in results.processes if (p.model, p.runtime) == (model, runtime)]
        if not processes:
            continue
        usual = [p.startup for p in processes if p.room == MODELS[model].room and not p.speculate]
        rounds = {p.round for p in processes}
        peak = Figure([max(p.peak_bytes for p in processes if p.round == n) / 2**20 for n in rounds])
        reading = MISSING
        if (rate := solo.get((model, runtime))) and model != "experts":  # A step reads only some experts.
            gigabytes = rate.median * results.weight_bytes[model][runtime] / 1e9
            reading = f"{number(gigabytes)} of {number(max(results.bandwidth[model]) / 1e9)}"
        lines.append([model, runtime, _figure(Figure(usual) if usual else None), _figure(peak), reading])
    caption = (
        "Start-up runs from before the runtime's import to its first token, with its caches warm. "
        "Peak memory is the largest resident size in a round, over the workloads that the runtime ran."
    )
    if solo:
        caption += (
            " The last column is solo's rate times the size of the weights, beside the rate at which "
            f"{results.threads} threads read as much memory."
        )
    return _table(["Model", "Runtime", "Start-up (s)", "Peak memory (MiB)", "Solo (GB/s)"], lines, caption)


def _settings(results: Results) -> Iterable[list[str]]:
    for runtime in RUNTIMES:
        settings = {k: v for p in results.processes if p.runtime == runtime for k, v in p.settings.items()}
        if settings:
            yield [runtime, "; ".join(f"{name}: {value}" for name, value in settings.items())]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    """Nothing, if there are no rows."""
    if not (body := list(rows)):
        return ""
    lines = [header, ["---"] * len(header), *body]
    table = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
    return f"{caption}\n\n{table}".lstrip()
