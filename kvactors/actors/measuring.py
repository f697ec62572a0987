"""The verbs that read the model's probabilities and draw nothing: feed, choose, probe and score."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvactors import messages
from kvactors.actors.actor import Actor, Outcome
from kvactors.actors.input_processor import replying_to
from kvactors.actors.mailbox import Envelope
from kvactors.engine.jobs import FeedJob, ScoreJob, Update
from kvactors.errors import Closed, ContextOverflow, InvalidRequest, TimedOut
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.parsers.reply_entries import parsed
from kvactors.replies import Delta, Probe, Reply, TokenLogprob, Usage
from kvactors.templates.prompt_builder import PromptBuilder, check_size

MAX_CHOICES, MAX_CHOICE_CHARS = 1024, 2**20


async def feed(actor: Actor, message: messages.Feed, envelope: Envelope) -> Outcome:
    def add(builder: PromptBuilder) -> History:
        actor.ctx.processor.check_tokens(message.tokens)
        return builder.with_tokens(message.tokens, reply=False)

    fed = await actor.compose(message, add)
    wanted = len(fed.log.tokens) - {"last": 1, "all": len(message.tokens), None: 0}[message.logits]
    if wanted < 0:
        raise InvalidRequest("The conversation is empty, so there are no logits to return.")
    logits = np.asarray((await _run(actor, envelope, FeedJob, fed.log, wanted=wanted)).result)
    result = None if message.logits is None else logits if message.logits == "all" else logits[0]
    return Outcome(result, fed if message.tokens else None)


async def probe(actor: Actor, message: messages.RunProbe, envelope: Envelope) -> Outcome:
    asked, answers = await _question(actor, message)
    last = await _run(actor, envelope, ScoreJob, asked.log, continuations=answers)
    return Outcome(_weighed(message.choices, answers, last), realign=True)


async def choose(actor: Actor, message: messages.Choose, envelope: Envelope) -> Outcome:
    processor, choices = actor.ctx.processor, message.choices
    # With its end of turn, a choice is not favoured for being the start of another.
    asked, answers = await _question(actor, messages.RunProbe(message.prompt, choices, end=True))
    last = await _run(actor, envelope, ScoreJob, prompt := asked.log, continuations=answers)
    shares = _weighed(choices, answers, last).probabilities
    best = choices.index(max(choices, key=shares.__getitem__))
    used, elapsed = len(prompt.tokens), time.monotonic() - envelope.sent
    dropped = asked.lost_since(actor.history)
    reply = Reply(
        text=choices[best],
        content=choices[best],
        tokens=answers[best],
        finish_reason="eos",
        usage=Usage(used, min(used, last.cached), len(answers[best]), dropped_messages=dropped),
        ttft=elapsed,
        duration=elapsed,
        probabilities=shares,
    )
    log = processor.answered(prompt, [Delta(reply.text, reply.tokens)])
    log = parsed(processor.reply_format, log, prompt, None)
    return Outcome(reply, asked.advanced(log), realign=True, replies=[reply])


async def score_tokens(actor: Actor, message: messages.ScoreTokens, envelope: Envelope) -> Outcome:
    def spell(builder: PromptBuilder) -> tuple[Transcript, list[int]]:
        log = builder.ready()
        if isinstance(message.text, str):
            return log, _spelled(actor, log, message.text, [], markers=True)
        actor.ctx.processor.check_tokens(message.text)
        return log, _spelled(actor, log, "", message.text)

    prompt, tokens = await actor.compose(message, spell)
    if not tokens:
        return Outcome([])
    last = await _run(actor, envelope, ScoreJob, prompt, continuations=[tokens], top=message.top)
    return Outcome(last.scores[0], realign=True)


async def score(actor: Actor, message: messages.Score, envelope: Envelope) -> Outcome:
    outcome = await score_tokens(actor, messages.ScoreTokens(message.text), envelope)
    return outcome._replace(result=_total(outcome.result))


async def _question(actor: Actor, message: messages.RunProbe) -> tuple[History, list[list[int]]]:
    """Returns the history with the question asked, and each choice's ids."""
    processor, choices = actor.ctx.processor, message.choices
    if not 0 < len(choices) <= MAX_CHOICES or not all(choices) or len(set(choices)) < len(choices):
        raise InvalidRequest(f"Give 1 to {MAX_CHOICES} different choices, none of them empty.")
    if (total := sum(map(len, choices))) > MAX_CHOICE_CHARS:
        raise InvalidRequest(f"The choices have {total} characters in all; the limit is {MAX_CHOICE_CHARS}.")

    def ask(builder: PromptBuilder) -> tuple[History, list[list[int]]]:
        asked = replying_to(builder, message.prompt, answer=not message.prefill)
        ending = processor.text.end_of_turn if message.end else []
        return asked, [_spelled(actor, asked.log, choice, ending) for choice in choices]

    return await processor.compose(ask, actor.history, actor.options, message, {"prefill": message.prefill})


def _spelled(
    actor: Actor, prompt: Transcript, text: str, ending: list[int], *, markers: bool = False
) -> list[int]:
    """Returns the ids of `text` and `ending`. With `markers`, one that a reply may hold is one token."""
    processor, used, limit = actor.ctx.processor, len(prompt.tokens), actor.ctx.router.context
    if text:
        processor.text.require_tokenizer("Text")
    check_size(len(text), used, limit)
    tokenizer, tokens = processor.tokenizer, list[int]()
    for part in re.split(f"({tokenizer.marker_pattern.pattern})", text) if markers else [text]:
        token = tokenizer.markers.get(part) if markers else None
        if token is not None and not processor.reply_format.ends_turn(token):
            tokens.append(token)
        else:
            tokens += tokenizer.spell(part.encode(), opening=not tokens and processor.opens_reply(prompt))
    tokens += ending
    if used + len(tokens) > limit:
        raise ContextOverflow(used, len(tokens), limit)
    return tokens


def _weighed(choices: list[str], answers: list[list[int]], last: Update) -> Probe:
    totals = np.array([_total(scores) for scores in last.scores])
    shares = np.exp(totals - totals.max())
    # A choice that goes on from another is part of that one's probability, so it adds no mass.
    mass, counted = 0.0, list[int]()
    for tokens, total in sorted(zip(answers, totals, strict=True)):
        if not counted or tokens[: len(counted)] != counted:
            mass, counted = mass + math.exp(total), tokens
    return Probe(
        probabilities=dict(zip(choices, (shares / shares.sum()).tolist(), strict=True)),
        logprobs=dict(zip(choices, totals.tolist(), strict=True)),
        mass=min(mass, 1.0),
    )


def _total(scores: Sequence[TokenLogprob]) -> float:
    return math.fsum(each.logprob for each in scores)


async def _run(
    actor: Actor, envelope: Envelope, kind: type[FeedJob | ScoreJob], log: Transcript, **fields: Any
) -> Update:
    """Runs a job whose result is of use only whole, and raises if it is stopped."""
    job = kind(name=actor.name, tokens=log.tokens, starts=log.starts(), options=actor.options, **fields)
    if (last := await actor.binding.run(lambda: job, envelope.halted, lambda _: None)) is not None:
        return last
    verb = type(envelope.message).__name__.lower().removeprefix("run")
    if envelope.halted.result() == "timeout":
        raise TimedOut(f"{verb} was not done after its timeout of {job.options.timeout:g} s.")
    raise Closed(f"{verb} was cancelled, or its conversation closed, before it was done.")
