"""Answering the tasks of `kvactors batch`, a row for each."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

import msgspec

import kvactors as kv
from kvactors.api.bodies import Request
from kvactors.api.map import derive_seed, in_order
from kvactors.api.tokens import encode_prompts
from kvactors.cli import common
from kvactors.cli.batch_input import Task, only_echoes
from kvactors.cli.batch_output import Row


class _Step(NamedTuple):
    """One message that a task sends. A step with no `request` sends none, and ends its task."""

    task: Task
    earlier: Row | None = None
    request: Request | None = None
    prompt: str | list[int] | None = None
    """A bare prompt, in place of the request's messages."""
    sample: int | None = 0
    """Which of the prompt's replies it asks for, or None for the log-probabilities of the prompt itself."""


async def answer(
    rt: kv.Runtime, tasks: Iterable[tuple[Task, Row | None]], concurrency: int
) -> AsyncGenerator[tuple[Row, bool], None]:
    """Yields each task's row, and whether it is new. A task that has a row from an earlier run keeps that.

    A record's own fault is its row. Any other, such as a device's, is raised.
    """

    async def start(step: _Step) -> kv.Pending[Any] | None:
        return None if step.request is None else await _send(rt, step, step.request)

    steps = (step for task, earlier in tasks for step in _steps(task, earlier))
    done: list[tuple[_Step, Any]] = []
    async with aclosing(in_order(steps, start, 2 * concurrency)) as results:  # Half of them send nothing.
        async for step, result in results:
            if isinstance(result, BaseException) and not isinstance(result, kv.InvalidRequest):
                raise result
            if step.request is not None:
                done.append((step, result))
            else:
                yield step.earlier or _row(rt, step.task, done), step.earlier is None
                done = []


def _steps(task: Task, earlier: Row | None) -> Iterator[_Step]:
    if (request := task.request) is not None and earlier is None:
        if not request.prompts:
            yield _Step(task, None, request)
        for prompt in request.prompts:
            scored = [None] if request.echo and "logprobs" in request.options else []
            for sample in (*scored, *range(request.n)):
                yield _Step(task, None, request, prompt, sample)
    yield _Step(task, earlier)


async def _send(rt: kv.Runtime, step: _Step, request: Request) -> kv.Pending[Any] | None:
    options = request.options
    if step.prompt is None:
        chat = await rt.spawn(messages=request.messages, temporary=True, **options)
        return chat.submit(kv.Sample(n=request.n) if request.n > 1 else kv.Generate()).then_close()
    (tokens,) = await encode_prompts(rt, [step.prompt])
    if step.sample is None:
        chat = await rt.spawn(temporary=True, cache_salt=options.get("cache_salt"))
        chat.submit(kv.Feed(tokens[:1], logits=None))
        return chat.submit(kv.ScoreTokens(tokens[1:], options["logprobs"])).then_close()
    if only_echoes(request):
        return None
    if step.sample and options.get("seed") is not None:
        options = options | {"seed": derive_seed(options["seed"], step.sample)}
    return (await rt.spawn(temporary=True, **options)).submit(kv.Generate(tokens=tokens)).then_close()


def _row(rt: kv.Runtime, task: Task, done: list[tuple[_Step, Any]]) -> Row:
    row, request, choices, scores = {"line": task.line} | task.labels, task.request, [], {}
    try:
        if request is None:
            raise kv.InvalidRequest(task.problem)
        for step, result in done:
            if isinstance(result, kv.InvalidRequest):
                raise result
            if step.sample is None:
                scores = {"prompt_logprobs": msgspec.json.decode(msgspec.json.encode([None, *result]))}
                continue
            for reply in result if isinstance(result, list) else [result]:
                fields = {"text": "", "tokens": []} if reply is None else _fields(reply, request)
                if request.echo and step.prompt is not None:
                    echo = step.prompt if isinstance(step.prompt, str) else rt.decode(step.prompt)
                    fields |= {"text": f"{echo}{fields['text']}", **scores}
                choices.append(fields)
    except kv.InvalidRequest as error:
        return row | {"error": str(error)}
    return row | choices[0] | ({"choices": choices} if choices[1:] else {}) | {"digest": task.digest}


def _fields(reply: kv.Reply, request: Request) -> Row:
    if reply.finish_reason in ("timeout", "cancelled"):
        raise kv.InvalidRequest(f"The reply was broken off ({reply.finish_reason}).")
    common.refuse_unfinished(reply, request.options)
    return common.reply_fields(reply) | {"content": reply.content.removeprefix(request.known_content)}
