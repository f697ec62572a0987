"""`kvactors devices`, `convert` and `doctor`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from kvactors.backends.devices import plan_devices, present_devices
from kvactors.cli import common
from kvactors.cli.common import complain, console, printable
from kvactors.doctor import CHECKS, examine
from kvactors.engine.factory import warn_of_stock_kernels
from kvactors.engine.self_check import TOLERANCE
from kvactors.kernels.build import Unavailable, build_all, library
from kvactors.kernels.operations import Operations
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
    model: common.ModelArgument = common.DEFAULT_MODEL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder. Default: the cache.")
    ] = None,
    weights: common.WeightsOption = "int8",
    max_context: common.ContextOption = None,
) -> None:
    """Convert a model to OpenVINO IR and compile the CPU kernels ahead of first use, and print the folder."""
    folder = convert_model(model, output=output, weights=weights, max_context=max_context)
    try:
        Operations(load_model(folder if output else model, weights=weights, max_context=max_context))
        build_all()
    except Unavailable as reason:
        warn_of_stock_kernels(str(reason))
    print(folder)


def doctor(
    model: common.ModelArgument = common.DEFAULT_MODEL,
    device: common.DevicesOption = None,
    weights: common.WeightsOption = "int8",
    kernels: common.KernelsOption = "auto",
) -> None:
    """Check on each device that rewind, fork, park and batching match a fresh run."""
    plans = plan_devices(Settings.parse({"devices": device, "weights": weights, "kernels": kernels}))
    loaded = load_model(model, weights=weights)
    verdicts = []
    for plan in plans:
        engines: list[Any] = [None] if plan.kind == "NPU" else ["paged", "stateful"]
        for engine in engines:
            with console.status(f"Checking {plan.name} ({engine or 'npu'})"):
                verdicts.append(examine(loaded, Device(plan.name, engine=engine), kernels=kernels))
    table = Table("Device", "Engine", "Kernels", *CHECKS, "Result", box=None)
    for verdict in verdicts:
        figures = (f"{verdict.errors[name]:.4f}" if verdict.errors else "-" for name in CHECKS)
        table.add_row(
            verdict.device,
            verdict.engine,
            _kernels(verdict.kernels, verdict.kernels_note),
            *figures,
            Text(*(("ok", "green") if verdict.passed else ("FAILED", "red"))),
        )
    console.print(table)
    console.print(
        f"Each figure is the largest error in a top log-probability. The limit is {TOLERANCE}.", style="dim"
    )
    for verdict in verdicts:
        if verdict.failure:
            complain(verdict.failure)
    if not all(verdict.passed for verdict in verdicts):
        raise typer.Exit(1)
