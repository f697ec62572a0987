"""`kvactors batch`: a reply to each record of a file."""

import asyncio
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import kvactors as kv
from kvactors.api import model_sources
from kvactors.api.map import reporter
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import common, flags
from kvactors.cli.batch_answers import answer
from kvactors.cli.batch_input import Row, Task, Tasks
from kvactors.cli.batch_output import Earlier, Results

LOG_SECONDS = 10
MAX_PIPED_BYTES = 2**30
MAX_NAMED = 30


@flags.grouped(options=flags.reply, settings=flags.runtime)
def batch(
    file: Annotated[
        Path, typer.Argument(help='JSON Lines such as {"prompt": "Hi"}, a CSV, or - for standard input.')
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The file of results, which a later run resumes. Default: print."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start the output afresh.")] = False,
    model: flags.Model = flags.DEFAULT_MODEL,
    system: flags.System = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Records in progress at once.")] = 128,
    encoding: Annotated[str | None, typer.Option(help="Such as cp1252. Default: UTF-8 or UTF-16.")] = None,
    *,
    options: dict[str, Any],
    settings: SettingKeywords,
) -> None:
    """Answer each record of a file, in order. Run it again to resume."""
    results = _results(file, output)
    with _rereadable(file) as path, results.locked() if results else contextlib.nullcontext():
        tasks = Tasks(path, "standard input" if str(file) == "-" else file, system, options, encoding)
        total = _count(tasks)
        loaded, tasks.model = model_sources.identified(model, settings)
        earlier = results.survey(tasks) if results and not overwrite else Earlier()
        if results and earlier.replies == total and earlier.intact:
            os.truncate(results.path, earlier.size)
            return common.note(f"All {total} records already have their reply in {output}.")
        if earlier.replies:
            common.note(f"Resuming: {earlier.replies} of {total} records already have their reply.")
        progress = sys.stderr.isatty() or _progress_lines()
        with kv.start(loaded, **settings) as rt, reporter(progress, total, earlier.replies) as report:
            work = _Work(rt.aio, tasks.name, concurrency, report, done=earlier.replies)
            if results:
                results.complete(tasks, earlier, work.write)
            else:
                work.write(tasks, sys.stdout)
    common.note(f"{total - work.failed} of {total} records answered. {work.summary()}")
    if work.failed:
        raise typer.Exit(1)
    return None


@dataclass
class _Work:
    """Answers tasks, and counts how they went."""

    rt: kv.Runtime
    input_name: object
    concurrency: int
    report: Callable[[int], object]
    done: int
    failed: int = 0
    cut_off: int = 0
    tokens: int = 0
    started: float = field(default_factory=time.monotonic)

    def write(self, tasks: Iterable[Task], file: TextIO) -> None:
        async def write_rows() -> None:
            async with contextlib.aclosing(answer(self.rt, tasks, self.concurrency)) as rows:
                async for task, row in rows:
                    print(common.json_line(row), file=file, flush=True)
                    if not task.earlier_row:
                        self._count(row)

        asyncio.run(write_rows())

    def summary(self) -> str:
        seconds = time.monotonic() - self.started
        speed = f"{self.tokens} tokens in {seconds:.1f} s, {self.tokens / max(seconds, 1e-3):.0f} tok/s."
        return speed + (f" {self.cut_off} replies stopped at their limit of tokens." if self.cut_off else "")

    def _count(self, row: Row) -> None:
        if "error" in row:
            self.failed += 1
            common.complain(f"{self.input_name}, line {row['line']}: {row['error']}")
        for choice in row.get("choices", [row]):
            self.tokens += len(choice.get("tokens", ()))
            self.cut_off += choice.get("finish_reason") == "length"
        self.done += 1
        self.report(self.done)


def _results(file: Path, output: Path | None) -> Results | None:
    if output is None or str(output) == "-":
        return None
    if output.exists():
        if not output.is_file():
            raise kv.InvalidRequest(f"{output} is not a regular file. Without -o, the results are printed.")
        source = os.fstat(sys.stdin.fileno()) if str(file) == "-" else file.stat()
        if os.path.samestat(source, output.stat()):
            raise kv.InvalidRequest(f"{output} is the input. Name another file for the output.")
    return Results(output)


@contextlib.contextmanager
def _rereadable(file: Path) -> Iterator[Path]:
    """Yields a file with the input. A pipe is copied, as all of it is checked before any is answered."""
    piped = str(file) == "-"
    if not piped and (file.is_file() or file.is_dir() or not file.exists()):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="kvactors-") as folder:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if piped else file.open("rb") as source,
            (path := Path(folder, "input")).open("wb") as copy,
        ):
            while chunk := source.read(2**20):
                if copy.tell() + copy.write(chunk) > MAX_PIPED_BYTES:
                    raise kv.InvalidRequest("Piped input is limited to 1 GiB. Give a file instead.")
        yield path


def _count(tasks: Tasks) -> int:
    """Counts the records, and names the fields that have no effect. Raises if all are bad."""
    total, good, first, ignored = 0, False, None, dict[str, None]()
    for task in tasks:
        total, good, first = total + 1, good or not task.problem, first or task
        if task.request and len(ignored) < MAX_NAMED:
            ignored |= dict.fromkeys(task.request.ignored)
    if first is None:
        raise kv.InvalidRequest(f"{tasks.name} has no records.")
    if not good:
        others = f" None of its {total} records can be answered." if total > 1 else ""
        advice = ' A table needs a column named "prompt".' * ("not valid JSON" in str(first.problem))
        raise kv.InvalidRequest(f"{tasks.name}, line {first.line}: {first.problem}{others}{advice}")
    if ignored:
        common.note(f"These have no effect on the replies: {', '.join(ignored):.1000}.")
    return total


def _progress_lines() -> Callable[[int, int | None], None]:
    """Returns a function that prints the progress now and then, for where a bar cannot be drawn."""
    due = 0.0

    def log(done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_SECONDS
            common.note(f"{done}/{total}")

    return log
