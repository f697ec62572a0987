"""The output of `kvactors batch`: a line for each task, in order. It is also all the state of a run."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import filelock

from kvactors.cli.batch_input import Row, Task
from kvactors.errors import InvalidRequest

Write = Callable[[Iterable[Task], TextIO], None]
_START = b'{"line": '


class Earlier(NamedTuple):
    """What a run finds in its output."""

    replies: int = 0
    covered: int = 0
    """How many tasks there are, up to the last that has a reply."""
    size: int = 0
    """The bytes up to the end of that reply. After it come only errors and a torn line."""
    intact: bool = True
    """Whether those tasks all have their reply, with the right line number."""


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        path = self._beside("lock")
        try:
            path.touch()  # filelock would make its folder, or take a refusal for another's lock.
            held = filelock.FileLock(path, timeout=0).acquire()
        except filelock.Timeout:
            raise InvalidRequest(f"Another run is writing {self.path}.") from None
        except OSError as error:
            raise InvalidRequest(f"Cannot write {self.path}: {error.strerror}.") from None
        try:
            with held:
                yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()

    def survey(self, tasks: Iterable[Task]) -> Earlier:
        """Raises unless every reply in the file answers one of `tasks`, in their order."""
        found, replies = Earlier(), self._replies()
        waiting = enumerate(tasks, 1)
        for number, row, size in replies:
            covered, task = next(((n, r) for n, r in waiting if r.digest == row["digest"]), (0, None))
            if task is None:
                raise self._foreign(number, "is the reply to another record, or from other options or model")
            in_place = number == covered == found.covered + 1 and row["line"] == task.line and size > 0
            found = Earlier(found.replies + 1, covered, size, found.intact and in_place)
        return found

    def complete(self, tasks: Iterable[Task], earlier: Earlier, write: Write) -> None:
        """Has `write` add the rows that the file lacks, each in its place."""
        waiting, size = iter(tasks), earlier.size
        if earlier.intact:
            waiting = itertools.islice(waiting, earlier.covered, None)
        else:  # Errors are tried again, as the record may have been mended. Their new rows belong in between.
            self._rewrite(self._paired(itertools.islice(waiting, earlier.covered)), write)
            size = self.path.stat().st_size
        with self.path.open("a", encoding="utf-8", newline="\n") as file:
            file.truncate(size)
            write(waiting, file)

    def _paired(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yields each task, with the reply that the file has for it as its `earlier_row`."""
        with contextlib.closing(self._replies()) as replies:
            rows = (row for _, row, _ in replies)
            row = next(rows, None)
            for task in tasks:
                if row is not None and row["digest"] == task.digest:
                    yield task._replace(earlier_row=row | {"line": task.line})
                    row = next(rows, None)
                else:
                    yield task

    def _rewrite(self, tasks: Iterable[Task], write: Write) -> None:
        """Writes a new file, which replaces the output only once it is whole."""
        path = self._beside("partial")
        try:
            with path.open("w", encoding="utf-8", newline="\n") as file:
                shutil.copymode(self.path, path)
                write(tasks, file)
                file.flush()
                os.fsync(file.fileno())
            path.replace(self.path.resolve())
        finally:
            path.unlink(missing_ok=True)

    def _replies(self) -> Generator[tuple[int, Row, int], None, None]:
        """Yields each reply with its number, and the offset after its line break (0 if it has none)."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            size = 0
            for number, line in enumerate(file, 1):
                size += len(line)
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    # A kill can tear the last line, and a power cut can leave zeros in its place.
                    torn = not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)])
                    if torn or line.isspace():
                        continue
                    row = None
                if not (isinstance(row, dict) and "line" in row and ("digest" in row or "error" in row)):
                    raise self._foreign(number, "was not written by kvactors batch")
                if "digest" in row:
                    yield number, row, size if line.endswith(b"\n") else 0

    def _foreign(self, line: int, what: str) -> InvalidRequest:
        return InvalidRequest(
            f"Cannot resume: line {line} of {self.path} {what}. Name another output, or give --overwrite."
        )

    def _beside(self, suffix: str) -> Path:
        real = self.path.resolve()
        return real.with_name(f".{real.name}.{suffix}")
