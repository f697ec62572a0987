"""The log-probabilities of given continuations, and the likeliest of them as a reply."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import anyio
import numpy as np

from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope
from kvactors.engine.sequence import Scoring
from kvactors.errors import Closed, ContextOverflow, InvalidRequest, KvActorsError
from kvactors.options import Options
from kvactors.replies import Reply, Usage
from kvactors.text.transcript import Transcript

MAX_CHOICES = 1024


@dataclass(frozen=True)
class Scorer:
    """Scores what might follow `prompt`. It changes no log, but may leave the binding's KV misaligned."""

    ctx: RuntimeContext
    name: str
    binding: DeviceBinding
    envelope: Envelope
    prompt: Transcript
    options: Options

    async def score(self, text: str) -> float:
        tokens = self._spelled(text, [])
        return (await self._run([tokens]))[0].total if tokens else 0.0

    async def choose(self, choices: list[str]) -> Reply:
        if not 0 < len(choices) <= MAX_CHOICES or not all(choices) or len(set(choices)) < len(choices):
            raise InvalidRequest(f"choose needs 1 to {MAX_CHOICES} different choices, none of them empty.")
        # With its end of turn, a choice is not favoured for being the start of another.
        answers = [self._spelled(choice, self.ctx.processor.end_of_turn) for choice in choices]
        jobs = await self._run(answers)
        totals = np.array([job.total for job in jobs])
        best, shares = int(totals.argmax()), np.exp(totals - totals.max())
        used, elapsed = len(self.prompt.tokens), time.monotonic() - self.envelope.sent
        return Reply(
            text=choices[best],
            tokens=answers[best],
            finish_reason="eos",
            usage=Usage(used, min(used, *(job.cached for job in jobs)), len(answers[best])),
            ttft=elapsed,
            duration=elapsed,
            probabilities=dict(zip(choices, (shares / shares.sum()).tolist(), strict=True)),
        )

    def _spelled(self, text: str, ending: list[int]) -> list[int]:
        processor, used, limit = self.ctx.processor, len(self.prompt.tokens), self.ctx.router.context
        processor.check_size(len(text), used, limit)
        opening = processor.tokenizer.chats and self.prompt.entries[-1].body == used
        tokens = processor.tokenizer.spell(text.encode(), opening=opening) + ending
        if used + len(tokens) > limit:
            raise ContextOverflow(used, len(tokens), limit)
        return tokens

    async def _run(self, continuations: Sequence[list[int]]) -> list[Scoring]:
        """In one batch where the engine shares their context; else in turn, each rewinding the last."""
        jobs = [Scoring(self.name, self.prompt.tokens, tokens, self.options) for tokens in continuations]
        errors: list[KvActorsError] = []
        if self.binding.worker.capabilities.shares and len(jobs) > 1:
            async with anyio.create_task_group() as group:
                for job in jobs:
                    group.start_soon(self._run_beside, job, errors)
        else:
            for job in jobs:
                await self.binding.run(job, self.envelope)
        if errors:
            raise errors[0]
        if not all(job.done for job in jobs):
            raise Closed("The request was cancelled, or its conversation closed, before it was done.")
        return jobs

    async def _run_beside(self, job: Scoring, errors: list[KvActorsError]) -> None:
        neighbour = self.binding.neighbour()
        neighbour.pin = neighbour.worker
        try:
            await neighbour.run(job, self.envelope)
        except KvActorsError as error:
            errors.append(error)
        finally:
            neighbour.vacate()
