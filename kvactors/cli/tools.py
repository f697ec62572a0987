"""The commands that start no conversation: `kvactors backup`, `devices`, `convert` and `doctor`."""

import sys
from contextlib import nullcontext
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from kvactors.api.backup import back_up
from kvactors.api.convert import prepare
from kvactors.api.doctor import CHECKS, Diagnosis, Examination
from kvactors.api.machine import offers
from kvactors.cli import flags
from kvactors.cli.common import complain, console, note, printable

Weights = Annotated[str, typer.Option(help="int8, int4, int4-sym (for NPUs), f16 or f32.")]


def backup(
    store: Annotated[Path, typer.Argument(help="The folder of a store that is not in use.")],
    target: Annotated[Path, typer.Argument(help="A new folder, which becomes a store.")],
) -> None:
    """Copy a store's sound conversations, and name those that are damaged."""
    copied, unread = back_up(store, target)
    for name, cause in unread.items():
        complain(f"Cannot read {name!r}: {cause}.")
    note(f"{copied} of {copied + len(unread)} conversations were copied to {target}.")
    if unread:
        raise typer.Exit(1)


def devices() -> None:
    """List the devices that OpenVINO finds."""
    table = Table("Device", "Name", "Engines", "Kernels", "Default KV budget", box=None)
    for offer in offers():
        budget = "unused unless named" if offer.kv_budget is None else f"{offer.kv_budget / 2**30:.1f} GiB"
        table.add_row(
            offer.device,
            printable(offer.name),
            ", ".join(offer.engines),
            _kernels(offer.kernels, offer.kernels_note),
            "fixed" if offer.engines == ["npu"] else budget,
        )
    console.print(table)


def _kernels(kind: str, remark: str) -> str:
    return printable(f"{kind} ({remark})" if remark else kind)


def convert(
    model: flags.ModelArgument = flags.DEFAULT_MODEL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder. Default: the cache.")
    ] = None,
    weights: Weights = "int8",
    max_context: Annotated[int | None, typer.Option(help="The longest conversation, in tokens.")] = None,
) -> None:
    """Convert a model for every device, ahead of first use. Prints the folder, and how the layers round."""
    folder, report = prepare(model, output=output, weights=weights, max_context=max_context)
    for line in report:
        print(printable(line), file=sys.stderr)
    print(folder)


def doctor(
    model: flags.ModelArgument = flags.DEFAULT_MODEL,
    device: flags.Devices = None,
    weights: Weights = "int8",
    kernels: Annotated[
        str, typer.Option(help="On a CPU: auto, native (ours) or stock (OpenVINO's).")
    ] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print a hardware report as JSON.")] = False,
    threads: Annotated[
        int | None, typer.Option(help="CPU threads in all. Default: one for each core.")
    ] = None,
) -> None:
    """Check on each device that rewind, fork, park and batching match a fresh run."""
    examination = Examination(model, devices=device, weights=weights, kernels=kernels, threads=threads)
    diagnoses = []
    for subject in examination.subjects:
        with nullcontext() if json else console.status(f"Checking {subject.name} {subject.engine or ''}"):
            diagnoses.append(examination.examine(subject))
    if json:
        print(dumps(examination.report(diagnoses), indent=2))
    else:
        _print_diagnoses(diagnoses)
    if not all(diagnosis.passed for diagnosis in diagnoses):
        raise typer.Exit(1)


def _print_diagnoses(diagnoses: list[Diagnosis]) -> None:
    table = Table("Device", "Engine", "Kernels", *CHECKS, "Limit", "Result", box=None)
    for diagnosis in diagnoses:
        figures = (
            f"{diagnosis.errors[name]:.4f}{'*' * (name in diagnosis.replayed)}" if diagnosis.errors else "-"
            for name in CHECKS
        )
        table.add_row(
            diagnosis.device,
            diagnosis.engine,
            _kernels(diagnosis.kernels, diagnosis.kernels_note),
            *figures,
            f"{diagnosis.limit:.2f}",
            Text(*(("ok", "green") if diagnosis.passed else ("FAILED", "red"))),
        )
    console.print(table)
    console.print("Each figure is the largest error in a top log-probability.", style="dim")
    if any(diagnosis.replayed for diagnosis in diagnoses):
        console.print("* The conversation was replayed, and no KV was reused.", style="dim")
    for diagnosis in diagnoses:
        faults = [
            f"{diagnosis.device}: {each}." for each in diagnosis.self_checks.values() if not each.passed
        ]
        for problem in [diagnosis.failure] if diagnosis.failure else faults:
            complain(problem)
