"""Many independent prompts, answered in order with a bounded number in flight."""

import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from kvactors._base.chat_messages import clean_messages
from kvactors._base.threads import wait
from kvactors.actors.actor import Actor
from kvactors.actors.mailbox import Envelope
from kvactors.actors.seeds import derive_seed
from kvactors.actors.supervisor import Supervisor
from kvactors.errors import InvalidRequest
from kvactors.messages import Generate
from kvactors.replies import Reply

Progress = bool | Callable[[int, int | None], object]


def question(messages: Any) -> list[dict[str, Any]]:
    """`messages`, checked to end in one that the assistant can answer."""
    history = clean_messages(messages)
    if not history or history[-1]["role"] == "assistant":
        raise InvalidRequest("The messages must end with one for the assistant to answer.")
    return history


async def replies(
    supervisor: Supervisor,
    lease: object,
    prompts: Iterable[Any],
    opening: list[dict[str, Any]],
    options: dict[str, Any],
    concurrency: int,
    progress: Progress,
) -> AsyncGenerator[Reply, None]:
    """A prompt that fails raises in its turn, so every reply before it is delivered."""
    seed = supervisor.ctx.settings.seed
    window: deque[tuple[Actor | None, Envelope]] = deque()

    async def start(index: int, prompt: Any) -> None:
        history = question([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        own = options
        if seed is not None and options.get("seed") is None:
            own = options | {"seed": derive_seed(seed, "map", index)}
        actor = await supervisor.spawn(opening + history, None, None, own, stored=False)
        window.append((actor, envelope := Envelope(Generate(), lease)))
        envelope.outcome.listen(actor.mailbox.close)  # Its KV need not wait for the reader.
        actor.mailbox.post(envelope, waits=True)

    waiting = enumerate(prompts)
    try:
        with reporter(progress, len(prompts) if isinstance(prompts, Sized) else None) as report:
            for done in itertools.count():
                try:
                    for index, prompt in itertools.islice(waiting, concurrency - len(window)):
                        await start(index, prompt)
                except Exception as error:
                    waiting = enumerate(())
                    window.append((None, failed := Envelope(Generate())))
                    failed.finish(error=error)
                if not window:
                    return
                try:
                    reply = await wait(window[0][1].outcome)
                except Exception as error:
                    error.add_note(f"It concerns prompt {done}, counting from 0.")
                    raise
                window.popleft()
                report(done + 1)
                yield reply
    finally:
        for actor, _ in window:
            if actor is not None:
                actor.mailbox.close()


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
