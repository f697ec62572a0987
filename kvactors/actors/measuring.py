"""The verbs that read the model's probabilities and draw nothing: feed, choose, probe and score."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvactors import messages
from kvactors.actors.actor import Actor, Outcome
from kvactors.actors.mailbox import Envelope
from kvactors.engine.jobs import FeedJob, ScoreJob, Update
from kvactors.errors import Closed, TimedOut
from kvactors.history.transcript import Transcript
from kvactors.parsers.reply_entries import parsed
from kvactors.replies import Delta, Probe, Reply, TokenLogprob, Usage


async def feed(actor: Actor, message: messages.Feed, envelope: Envelope) -> Outcome:
    fed, wanted = await actor.prepare(actor.ctx.processor.for_feed, message)
    logits = np.asarray((await _run(actor, envelope, FeedJob, fed.log, wanted=wanted)).result)
    result = None if message.logits is None else logits if message.logits == "all" else logits[0]
    return Outcome(result, fed if message.tokens else None)


async def probe(actor: Actor, message: messages.RunProbe, envelope: Envelope) -> Outcome:
    asked, answers = await actor.prepare(actor.ctx.processor.for_probe, message)
    last = await _run(actor, envelope, ScoreJob, asked.log, continuations=answers)
    return Outcome(_weighed(message.choices, answers, last), realign=True)


async def choose(actor: Actor, message: messages.Choose, envelope: Envelope) -> Outcome:
    processor, choices = actor.ctx.processor, message.choices
    # With its end of turn, a choice is not favoured for being the start of another.
    asked, answers = await actor.prepare(
        processor.for_probe, messages.RunProbe(message.prompt, choices, end=True)
    )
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
    prompt, tokens = await actor.prepare(actor.ctx.processor.for_score, message)
    if not tokens:
        return Outcome([])
    last = await _run(actor, envelope, ScoreJob, prompt, continuations=[tokens], top=message.top)
    return Outcome(last.scores[0], realign=True)


async def score(actor: Actor, message: messages.Score, envelope: Envelope) -> Outcome:
    outcome = await score_tokens(actor, messages.ScoreTokens(message.text), envelope)
    return outcome._replace(result=_total(outcome.result))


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
