"""`kvactors batch`: a reply to each record of a file."""

import asyncio
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import kvactors as kv
from kvactors.api import model_sources
from kvactors.api.map import reporter
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import common, flags
from kvactors.cli.batch_answers import answer
from kvactors.cli.batch_input import Task, Tasks
from kvactors.cli.batch_output import Earlier, Results, Row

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
            with results.appending(earlier.size):
                return common.note(f"All {total} records already have their reply in {output}.")
        if earlier.replies:
            common.note(f"Resuming: {earlier.replies} of {total} records already have their reply.")
        with kv.start(loaded, **settings) as rt, _progress(earlier.replies, total) as report:
            work = _Work(rt.aio, tasks.name, concurrency, report)
            work.run(tasks, results, earlier)
    common.note(f"{total - work.failed} of {total} records answered. {work.summary()}")
    if work.failed:
        raise typer.Exit(1)
    return None


class _Work:
    def __init__(
        self, rt: kv.Runtime, name: object, concurrency: int, report: Callable[[int], object]
    ) -> None:
        self._rt, self._name, self._concurrency, self._report = rt, name, concurrency, report
        self._started, self._done, self._tokens, self._cut_off, self.failed = time.monotonic(), 0, 0, 0, 0

    def run(self, tasks: Tasks, results: Results | None, earlier: Earlier) -> None:
        waiting, size = iter(tasks), earlier.size
        if results and not earlier.intact:
            # Errors are tried again, as the record may have been mended. Their new rows belong in between.
            with results.rewriting() as file:
                asyncio.run(self._write(results.paired(itertools.islice(waiting, earlier.covered)), file))
            size = results.path.stat().st_size
        else:
            waiting = itertools.islice(waiting, earlier.covered, None)
        with results.appending(size) if results else contextlib.nullcontext(sys.stdout) as file:
            asyncio.run(self._write(zip(waiting, itertools.repeat(None)), file))

    def summary(self) -> str:
        seconds = time.monotonic() - self._started
        speed = f"{self._tokens} tokens in {seconds:.1f} s, {self._tokens / max(seconds, 1e-3):.0f} tok/s."
        return speed + (
            f" {self._cut_off} replies stopped at their limit of tokens." if self._cut_off else ""
        )

    async def _write(self, pairs: Iterable[tuple[Task, Row | None]], file: TextIO) -> None:
        async with contextlib.aclosing(answer(self._rt, pairs, self._concurrency)) as rows:
            async for row, is_new in rows:
                if "error" in row:
                    self.failed += 1
                    common.complain(f"{self._name}, line {row['line']}: {row['error']}")
                elif is_new:
                    for choice in row.get("choices", [row]):
                        self._tokens += len(choice["tokens"])
                        self._cut_off += choice.get("finish_reason") == "length"
                print(common.json_line(row), file=file, flush=True)
                self._done += is_new
                self._report(self._done)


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


@contextlib.contextmanager
def _progress(earlier: int, total: int) -> Iterator[Callable[[int], object]]:
    """Shows progress as a bar in a terminal, and otherwise as a line now and then."""
    due = 0.0

    def log(done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_SECONDS
            common.note(f"{done}/{total}")

    with reporter(sys.stderr.isatty() or log, total, earlier) as report:
        yield lambda done: report(earlier + done)
