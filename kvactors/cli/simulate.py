"""`kvactors simulate`: virtual users, a live display, and a report."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
import typer
from rich import box, progress
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from kvactors import sim
from kvactors.api.runtime import open_runtime
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import flags
from kvactors.cli.common import console, note, printable
from kvactors.cluster import open_cluster
from kvactors.errors import InvalidRequest
from kvactors.sim import summary
from kvactors.sim.load import MAX_USERS, RESTLESS
from kvactors.sim.monitor import Watcher

_LOAD, _GOAL = sim.Load(), sim.Goal()


def _option(panel: str, help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel)


_users, _goal, _output, _ray = (partial(_option, panel) for panel in ("Users", "Goal", "Output", "Cluster"))


@flags.grouped(settings=flags.runtime)
def simulate(
    file: Annotated[
        Path | None,
        typer.Argument(help="ShareGPT, OpenAI-messages or MT-Bench. Default: a built-in scenario."),
    ] = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    users: Annotated[
        str | None, _users("How many, or a sweep such as 1,4,16. Default: 8, or one for each in FILE.")
    ] = None,
    rate: Annotated[float | None, _users("Arrivals a second. Default: all come at the start.")] = None,
    think: Annotated[float, _users("Mean seconds between a reply and the next request.")] = _LOAD.think,
    turns: Annotated[int | None, _users("The most turns that a user takes.")] = None,
    max_tokens: Annotated[int, _users("The longest reply.")] = _LOAD.max_tokens,
    temperature: Annotated[float, _users("For sampling.")] = _LOAD.temperature,
    rewind: Annotated[float | None, _users("Chance at each turn to go back and rephrase.")] = None,
    regenerate: Annotated[float | None, _users("Chance to ask for another reply.")] = None,
    fork: Annotated[float | None, _users("Chance to ask a side question in a branch.")] = None,
    abandon: Annotated[float | None, _users("Chance to leave in the middle of a reply.")] = None,
    seed: Annotated[int, _users("Fixes what users do and say.")] = _LOAD.seed,
    skip_bad: Annotated[bool, _users("Warn of bad records in FILE, and go on.", "--skip-bad")] = False,
    goal_ttft: Annotated[float, _goal("Seconds to the first token.")] = _GOAL.ttft,
    goal_itl: Annotated[float, _goal("Mean seconds between a reply's tokens.")] = _GOAL.itl,
    goal_share: Annotated[float, _goal("The share of requests that must meet both.")] = _GOAL.share,
    as_json: Annotated[bool, _output("Print JSON in place of the tables.", "--json")] = False,
    html: Annotated[Path | None, _output("Also write a page with plots to this file.")] = None,
    ray: Annotated[bool, _ray("Run on Ray workers.", "--ray")] = False,
    workers: Annotated[int | None, _ray("How many. Default: 2.")] = None,
    address: Annotated[str | None, _ray("A running Ray. Default: start one here.")] = None,
    *,
    settings: SettingKeywords,
) -> None:
    """Put virtual users on the model, and report what they experienced."""
    placing = _given(workers=workers, address=address)
    if placing and not ray:
        raise InvalidRequest("--workers and --address need --ray.")
    if html is not None:
        _check_target(html, file)
    on_bad = (lambda error: note(f"Skipped: {error}")) if skip_bad else None
    scripts = None if file is None else sim.read_scripts(file, on_bad=on_bad)
    counts = [min(len(scripts), MAX_USERS) if scripts else _LOAD.users] if users is None else _counts(users)
    chances = _given(rewind=rewind, regenerate=regenerate, fork=fork, abandon=abandon)
    load = sim.Load(
        rate=rate,
        think=think,
        turns=turns,
        max_tokens=max_tokens,
        temperature=temperature,
        habits=msgspec.structs.replace(sim.Habits() if scripts else RESTLESS, **chances),
        goal=sim.Goal(ttft=goal_ttft, itl=goal_itl, share=goal_share),
        seed=seed,
    )
    opener = partial(open_cluster if ray else open_runtime, model, **placing, **settings)
    runs: list[sim.Report] = []
    try:
        with _display() as watcher:
            anyio.run(
                partial(sim.sweep, opener, load, counts, scripts, on_sample=watcher, on_report=runs.append)
            )
    finally:
        if runs:  # Ctrl-C, or an error in a later run, does not cost those that have finished.
            unfinished = sorted(set(counts))[len(runs) :]
            _report(msgspec.structs.replace(sim.Sweep.of(runs), unfinished=unfinished), as_json, html)
    if any(run.errors for run in runs):
        raise typer.Exit(1)


def _report(sweep: sim.Sweep, as_json: bool, html: Path | None) -> None:
    if as_json:
        # This is ASCII, which no code page changes and in which nothing can drive a terminal.
        print(json.dumps(msgspec.to_builtins(sweep), indent=2))
    else:
        _print_tables(sweep)
    if html is not None:
        try:
            html.write_text(sim.html_report(sweep), encoding="utf-8")
        except OSError as error:
            raise InvalidRequest(f"Cannot write {html}: {error.strerror}.") from None


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _counts(text: str) -> list[int]:
    parts = re.split(r"[,\s]+", text.strip(", "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) and int(part) <= MAX_USERS for part in parts):
        raise InvalidRequest(
            f"--users takes numbers from 1 to {MAX_USERS}, such as 1000 or 1,4,16, not {text!r:.60}."
        )
    return [int(part) for part in parts]


def _check_target(html: Path, file: Path | None) -> None:
    """Refuses a report's path before the run, which may be long."""
    if html.is_dir() or not html.parent.is_dir():
        raise InvalidRequest(f"Cannot write {html}: give --html a file in a folder that exists.")
    if file is not None and html.resolve() == file.resolve():
        raise InvalidRequest(f"--html would overwrite {file}, the file to replay.")


@contextmanager
def _display() -> Iterator[Watcher]:
    """Shows progress on standard error, so that the report can be piped."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", justify="right"),
        progress.BarColumn(bar_width=30),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    tasks: dict[int, progress.TaskID] = {}

    def watch(load: sim.Load, now: sim.Sample) -> None:
        if load.users not in tasks:
            tasks[load.users] = bars.add_task(summary.users(load.users), total=load.users)
        bars.update(tasks[load.users], completed=now.users_done)
        status = (
            f"{now.users_active:,} present, {now.running:,} running, {now.queued:,} queued; "
            f"{now.requests:,} requests, {now.failed:,} failed\n"
            f"{now.tokens / max(now.time, 0.1):,.0f} tokens/s; KV {summary.size(now.kv_device)} on devices, "
            f"{summary.size(now.kv_host + now.kv_disk)} parked; memory {summary.size(now.memory)}"
        )
        live.update(Group(bars, Text(status, "dim")))

    waiting = Text("Loading the model...", "dim")
    with Live(waiting, console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        yield watch


def _print_tables(sweep: sim.Sweep) -> None:
    console.print(Text(printable(sweep.runs[0].model), "bold"))
    for head, rows in (summary.figures(sweep), summary.devices(sweep)):
        columns = (
            Column(name, justify="right" if i else "left", overflow="fold") for i, name in enumerate(head)
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table, "")
    for error in summary.errors(sweep):
        console.print(Text(printable(error), "red"))
    console.print(Text(printable(summary.setting(sweep)), "dim"))
    console.print(Text(f"Goal: {summary.goal(sweep)}", "dim"))
    console.print(Text(summary.verdict(sweep), "bold"))
