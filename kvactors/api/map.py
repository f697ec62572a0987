"""Many independent prompts, answered in order with a bounded number in flight."""

import itertools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sized
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

from kvactors._base.threads import until_done
from kvactors.actors.seeds import derive_seed
from kvactors.api.stream import Pending
from kvactors.replies import Reply

__all__ = ["Progress", "derive_seed", "in_order", "map_replies", "reporter"]
Item = TypeVar("Item")
T = TypeVar("T")
Progress = bool | Callable[[int, int | None], object]


async def in_order(
    items: Iterable[Item], start: Callable[[Item], Awaitable[Pending[T] | None]], concurrency: int
) -> AsyncGenerator[tuple[Item, T | BaseException | None], None]:
    """Yields each item with the result of what `start` sent for it, or with the error of either.

    At most `concurrency` items are read ahead. Closing the generator cancels those in flight.
    """
    window: deque[tuple[Item, Pending[T] | Exception | None]] = deque()
    waiting, unreadable = iter(items), None

    async def started(item: Item) -> Pending[T] | Exception | None:
        try:
            return await start(item)
        except Exception as error:
            return error

    try:
        while True:
            try:
                for item in itertools.islice(waiting, concurrency - len(window)):
                    window.append((item, await started(item)))
            except Exception as error:  # `items` itself failed. What it gave before is still answered.
                waiting, unreadable = iter(()), error
            if not window:
                break
            item, sent = window[0]
            if isinstance(sent, Pending):
                await until_done(sent.outcome)
                yield item, sent.outcome.error() or sent.result()
            else:
                yield item, sent
            window.popleft()
    finally:
        for _, sent in window:
            if isinstance(sent, Pending):
                sent.cancel()
    if unreadable is not None:
        raise unreadable


async def map_replies(
    prompts: Iterable[Any],
    start: Callable[[tuple[int, Any]], Awaitable[Pending[Reply]]],
    concurrency: int,
    progress: Progress,
) -> AsyncGenerator[Reply, None]:
    """Serves `Runtime.map`. A prompt that fails raises in its place, after every reply before it."""
    with reporter(progress, len(prompts) if isinstance(prompts, Sized) else None) as report:
        async with aclosing(in_order(enumerate(prompts), start, concurrency)) as results:
            async for (index, _), result in results:
                if isinstance(result, BaseException):
                    result.add_note(f"It concerns prompt {index}, counting from 0.")
                    raise result
                assert result is not None
                report(index + 1)
                yield result


@contextmanager
def reporter(progress: Progress, total: int | None, start: int = 0) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with how many are done."""
    if callable(progress):
        yield lambda done: progress(done, total)
    elif progress:
        from rich import console  # Only here, as it would slow every start.
        from rich import progress as bars

        columns = (
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with bars.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done: bar.update(task, completed=done)
    else:
        yield lambda done: None
