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
from kvactors.engine.self_check import TOLERANCE
from kvactors.models import convert_model, load_model
from kvactors.settings import Device, Settings


def devices() -> None:
    """List the devices that OpenVINO finds."""
    table = Table("Device", "Name", "Engines", "Default KV budget", box=None)
    names = present_devices()
    for plan in plan_devices(Settings()):
        engines, budget = (
            ("npu", "fixed")
            if plan.kind == "NPU"
            else ("paged, stateful", f"{plan.kv_budget / 2**30:.1f} GiB")
        )
        table.add_row(plan.name, printable(names[plan.name]), engines, budget)
    console.print(table)


def convert(
    model: common.ModelArgument = common.DEFAULT_MODEL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder. Default: the cache.")
    ] = None,
    weights: common.WeightsOption = "int8",
    max_context: common.ContextOption = None,
) -> None:
    """Convert a model to OpenVINO IR ahead of its first use, and print the folder."""
    print(convert_model(model, output=output, weights=weights, max_context=max_context))


def doctor(
    model: common.ModelArgument = common.DEFAULT_MODEL,
    device: common.DevicesOption = None,
    weights: common.WeightsOption = "int8",
) -> None:
    """Check on each device that rewind, fork, park and batching match a fresh run."""
    plans = plan_devices(Settings.parse({"devices": device, "weights": weights}))
    loaded = load_model(model, weights=weights)
    verdicts = []
    for plan in plans:
        engines: list[Any] = [None] if plan.kind == "NPU" else ["paged", "stateful"]
        for engine in engines:
            with console.status(f"Checking {plan.name} ({engine or 'npu'})"):
                verdicts.append(examine(loaded, Device(plan.name, engine=engine)))
    table = Table("Device", "Engine", *CHECKS, "Result", box=None)
    for verdict in verdicts:
        figures = (f"{verdict.errors[name]:.4f}" if verdict.errors else "-" for name in CHECKS)
        table.add_row(
            verdict.device,
            verdict.engine,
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
