"""`kvactors batch`: a reply to each record of a file."""

import asyncio
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import kvactors as kv
from kvactors.api.map import reporter
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import common, flags
from kvactors.cli.batch_input import Request, Requests
from kvactors.cli.batch_output import Earlier, Results, Row

LOG_SECONDS = 10
MAX_PIPED_BYTES = 2**30


@flags.grouped(options=flags.reply, settings=flags.runtime)
def batch(
    file: Annotated[
        Path, typer.Argument(help='JSON Lines such as {"prompt": "Hi"}, or - for standard input.')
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
    *,
    options: dict[str, Any],
    settings: SettingKeywords,
) -> None:
    """Answer each record of a file, in order. Run it again to resume."""
    results = _results(file, output)
    with _rereadable(file) as path, results.locked() if results else contextlib.nullcontext():
        identity = [str(Path(model).resolve()) if Path(model).exists() else model, settings["weights"]]
        requests = Requests(path, "standard input" if str(file) == "-" else file, system, options, identity)
        total = _count(requests)
        earlier = results.survey(requests) if results and not overwrite else Earlier()
        if results and earlier.replies == total and earlier.intact:
            with results.appending(earlier.size):
                return common.note(f"All {total} records already have their reply in {output}.")
        if earlier.replies:
            common.note(f"Resuming: {earlier.replies} of {total} records already have their reply.")
        with kv.start(model, **settings) as rt, _progress(earlier.replies, total) as report:
            work = _Work(rt.aio, requests.name, concurrency, report)
            work.run(requests, results, earlier)
    common.note(f"{total - work.failed} of {total} records answered. {work.speed()}")
    if work.failed:
        raise typer.Exit(1)
    return None


class _Work:
    def __init__(
        self, rt: kv.Runtime, name: object, concurrency: int, report: Callable[[int], object]
    ) -> None:
        self._rt, self._name, self._concurrency, self._report = rt, name, concurrency, report
        self._started, self._done, self._tokens, self.failed = time.monotonic(), 0, 0, 0

    def run(self, requests: Requests, results: Results | None, earlier: Earlier) -> None:
        waiting, size = iter(requests), earlier.size
        if results and not earlier.intact:
            # Errors are tried again, as the record may have been mended. Their new rows belong in between.
            with results.rewriting() as file:
                asyncio.run(self._write(results.paired(itertools.islice(waiting, earlier.covered)), file))
            size = results.path.stat().st_size
        else:
            waiting = itertools.islice(waiting, earlier.covered, None)
        with results.appending(size) if results else contextlib.nullcontext(sys.stdout) as file:
            asyncio.run(self._write(zip(waiting, itertools.repeat(None)), file))

    def speed(self) -> str:
        seconds = time.monotonic() - self._started
        return f"{self._tokens} tokens in {seconds:.1f} s, {self._tokens / max(seconds, 1e-3):.0f} tok/s."

    async def _write(self, pairs: Iterable[tuple[Request, Row | None]], file: TextIO) -> None:
        window: deque[tuple[asyncio.Task[Row], bool]] = deque()
        waiting = iter(pairs)
        try:
            while True:
                for request, row in itertools.islice(waiting, self._concurrency - len(window)):
                    window.append((asyncio.create_task(self._row(request, row)), row is None))
                if not window:
                    return
                row = await window[0][0]
                _, is_new = window.popleft()
                if "error" in row:
                    common.complain(f"{self._name}, line {row['line']}: {row['error']}")
                print(common.json_line(row), file=file, flush=True)
                self._done += is_new
                self._report(self._done)
        finally:
            for task, _ in window:
                task.cancel()
            await asyncio.gather(*(task for task, _ in window), return_exceptions=True)

    async def _row(self, request: Request, earlier: Row | None) -> Row:
        """A record's own fault is its row. Any other, such as a device's, ends the run."""
        if earlier is not None:
            return earlier
        row = {"line": request.line} | request.labels
        try:
            if request.problem:
                raise kv.InvalidRequest(request.problem)
            reply: kv.Reply = await self._rt.complete(request.messages, **request.options)
            self._tokens += len(reply.tokens)
            row |= common.reply_fields(reply) | {"digest": request.digest}
        except kv.InvalidRequest as error:
            self.failed += 1
            row["error"] = str(error)
        return row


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
    """A pipe is copied, as the input is checked whole before any of it is answered."""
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


def _count(requests: Requests) -> int:
    """Raises if there is nothing to answer, as for a file of another kind."""
    total, good, first = 0, False, None
    for request in requests:
        total, good, first = total + 1, good or not request.problem, first or request
    if first is None:
        raise kv.InvalidRequest(f"{requests.name} has no records.")
    if not good:
        others = f" None of its {total} records can be answered." if total > 1 else ""
        raise kv.InvalidRequest(f"{requests.name}, line {first.line}: {first.problem}{others}")
    return total


@contextlib.contextmanager
def _progress(earlier: int, total: int) -> Iterator[Callable[[int], object]]:
    """A bar in a terminal, and now and then a line in a log."""
    due = 0.0

    def log(done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_SECONDS
            common.note(f"{done}/{total}")

    with reporter(sys.stderr.isatty() or log, total, earlier) as report:
        yield lambda done: report(earlier + done)
