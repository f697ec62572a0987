"""Answers the tasks of `kvactors batch`, with a row for each."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Literal, NamedTuple

import msgspec

import kvactors as kv
from kvactors.api.bodies import Request
from kvactors.api.map import in_order
from kvactors.api.tokens import encode_prompts
from kvactors.cli import common
from kvactors.cli.batch_input import Row, Task


class _Step(NamedTuple):
    """A part of a task that takes one conversation. The task's last step, its "end", takes none."""

    task: Task
    kind: Literal["score", "reply", "end"]
    prompt: str | list[int] | None = None
    """A bare prompt, in place of the request's messages."""
    sample: int = 0


async def answer(
    rt: kv.Runtime, tasks: Iterable[Task], concurrency: int
) -> AsyncGenerator[tuple[Task, Row], None]:
    """Yields each task with its row. A record's own fault is its row, and any other fault is raised."""

    async def start(step: _Step) -> kv.Pending[Any] | None:
        if (request := step.task.request) is None or step.kind == "end":
            return None
        tokens = None if step.prompt is None else (await encode_prompts(rt, [step.prompt]))[0]
        if tokens and step.kind == "score":
            return request.score(await request.spawn(rt), tokens)
        if request.only_echoes:
            return None
        return (await request.spawn(rt)).submit(request.reply_message(tokens, step.sample)).then_close()

    steps = (step for task in tasks for step in _steps(task))
    done: list[tuple[_Step, Any]] = []
    async with aclosing(in_order(steps, start, 2 * concurrency)) as results:  # Half of the steps are ends.
        async for step, result in results:
            if isinstance(result, BaseException) and not isinstance(result, kv.InvalidRequest):
                raise result
            if step.kind == "end":
                yield step.task, step.task.earlier_row or _row(rt, step.task, done)
                done = []
            else:
                done.append((step, result))


def _steps(task: Task) -> Iterator[_Step]:
    if (request := task.request) and not task.earlier_row:
        if not request.prompts:
            yield _Step(task, "reply")
        for prompt in request.prompts:
            if request.scores_prompts:
                yield _Step(task, "score", prompt)
            yield from (_Step(task, "reply", prompt, sample) for sample in range(request.n))
    yield _Step(task, "end")


def _row(rt: kv.Runtime, task: Task, done: list[tuple[_Step, Any]]) -> Row:
    row, request, choices, scores = {"line": task.line} | task.labels, task.request, [], {}
    try:
        if request is None:
            raise kv.InvalidRequest(task.problem)
        for step, result in done:
            if isinstance(result, kv.InvalidRequest):
                raise result
            if step.kind == "score":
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
