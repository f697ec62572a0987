"""`kvactors devices`, `convert` and `doctor`."""

import logging
from contextlib import nullcontext
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from kvactors.api.doctor import CHECKS, Verdict, examine, hardware_report
from kvactors.backends.devices import plan_devices, present_devices
from kvactors.backends.native.build import Unavailable, build_all, library
from kvactors.backends.select import BackendSelector
from kvactors.cli import flags
from kvactors.cli.common import complain, console, printable
from kvactors.errors import KvActorsError
from kvactors.models import convert_model, load_model
from kvactors.settings import Device, Settings


def devices() -> None:
    """List the devices that OpenVINO finds."""
    table = Table("Device", "Name", "Engines", "Kernels", "Default KV budget", box=None)
    names = present_devices()
    for plan in plan_devices(Settings()):
        engines, budget = (
            ("npu", "fixed")
            if plan.kind == "NPU"
            else ("paged, stateful", f"{plan.kv_budget / 2**30:.1f} GiB")
        )
        table.add_row(
            plan.name,
            printable(names[plan.name]),
            engines,
            _cpu_kernels() if plan.kind == "CPU" else "stock",
            budget,
        )
    console.print(table)


def _cpu_kernels() -> str:
    try:
        return _kernels("native", library().isa)
    except Unavailable as reason:
        return _kernels("stock", str(reason))


def _kernels(kind: str, note: str) -> str:
    return printable(f"{kind} ({note})" if note else kind)


def convert(
    model: flags.ModelArgument = flags.DEFAULT_MODEL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder. Default: the cache.")
    ] = None,
    weights: flags.Weights = "int8",
    max_context: flags.Context = None,
) -> None:
    """Convert a model to OpenVINO IR and prepare the CPU for it ahead of first use. Prints the folder."""
    folder = convert_model(model, output=output, weights=weights, max_context=max_context)
    loaded = load_model(folder if output else model, weights=weights, max_context=max_context)
    settings = Settings(devices=["CPU"])
    try:
        BackendSelector(
            loaded, plan_devices(settings)[0], settings
        ).build()  # It packs the weights, and checks.
    except KvActorsError as error:  # The model may be meant for another machine.
        logging.getLogger("kvactors").warning("%s", error)
    build_all()
    print(folder)


def doctor(
    model: flags.ModelArgument = flags.DEFAULT_MODEL,
    device: flags.Devices = None,
    weights: flags.Weights = "int8",
    kernels: flags.Kernels = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print a hardware report as JSON.")] = False,
    threads: flags.Threads = None,
) -> None:
    """Check on each device that rewind, fork, park and batching match a fresh run."""
    plans = plan_devices(
        Settings.parse({"devices": device, "weights": weights, "kernels": kernels, "threads": threads})
    )
    loaded = load_model(model, weights=weights)
    verdicts = []
    for plan in plans:
        engines: list[Any] = [None] if plan.kind == "NPU" else ["paged", "stateful"]
        for engine in engines:
            with nullcontext() if json else console.status(f"Checking {plan.name} ({engine or 'npu'})"):
                verdicts.append(
                    examine(loaded, Device(plan.name, engine=engine), kernels=kernels, threads=threads)
                )
    if json:
        print(dumps(hardware_report(loaded, plans, verdicts), indent=2))
    else:
        _print_verdicts(verdicts)
    if not all(verdict.passed for verdict in verdicts):
        raise typer.Exit(1)


def _print_verdicts(verdicts: list[Verdict]) -> None:
    table = Table("Device", "Engine", "Kernels", *CHECKS, "Limit", "Result", box=None)
    for verdict in verdicts:
        figures = (
            f"{verdict.errors[name]:.4f}{'*' * (name in verdict.replayed)}" if verdict.errors else "-"
            for name in CHECKS
        )
        table.add_row(
            verdict.device,
            verdict.engine,
            _kernels(verdict.kernels, verdict.kernels_note),
            *figures,
            f"{verdict.limit:.2f}",
            Text(*(("ok", "green") if verdict.passed else ("FAILED", "red"))),
        )
    console.print(table)
    console.print("Each figure is the largest error in a top log-probability.", style="dim")
    if any(verdict.replayed for verdict in verdicts):
        console.print("* The conversation was replayed, and no KV was reused.", style="dim")
    for verdict in verdicts:
        faults = [f"{verdict.device}: {each}." for each in verdict.self_checks.values() if not each.passed]
        for problem in [verdict.failure] if verdict.failure else faults:
            complain(problem)
