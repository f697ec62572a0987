"""One virtual user. What it does depends on the seed and its number, never on timing."""

import random
import time

import anyio

from kvactors.api.conversation import Conversation
from kvactors.api.runtime import Runtime
from kvactors.errors import KvActorsError
from kvactors.replies import Reply
from kvactors.sim.load import Load
from kvactors.sim.metrics import Metrics
from kvactors.sim.scripts import Said, Script

REPHRASING = "Let me ask that again. "
SIDE_QUESTION = "What would be another way to answer that?"


class User:
    def __init__(self, number: int, script: Script, load: Load, metrics: Metrics) -> None:
        self._script, self._load, self._metrics = script, load, metrics
        self._rng = random.Random(f"{load.seed}/{number}")

    async def visit(self, runtime: Runtime) -> None:
        """Plays the script. An error ends this visit alone, and counts as one failed request."""
        load = self._load
        await self._think(load.rate is None)
        self._metrics.arrive()
        try:
            async with await runtime.spawn(
                messages=self._script.opening,
                temporary=True,
                max_tokens=load.max_tokens,
                temperature=load.temperature,
                on_overflow="drop_oldest",
                tools=self._script.tools or None,
            ) as chat:
                for index, turn in enumerate(self._script.turns[: load.turns]):
                    if index:
                        await self._think()
                        if "tool_calls" in turn[0]:
                            # The results that follow answer the recorded calls, and not the model's reply.
                            await chat.rewind(to=chat.spans[-1].start)
                    if not await self._take_turn(chat, turn):
                        break
        except KvActorsError as error:
            self._metrics.fail(error)
        finally:
            self._metrics.leave()

    async def _take_turn(self, chat: Conversation, turn: list[Said]) -> bool:
        """Returns whether the user stays."""
        prompt = turn[-1]["content"] if turn[-1]["role"] == "user" else None
        for message in turn if prompt is None else turn[:-1]:
            await chat.append(**{"content": ""} | message)
        if self._does("abandon"):
            await self._ask(chat, prompt, patience=self._rng.randint(1, max(1, self._load.max_tokens // 2)))
            return False
        reply = await self._ask(chat, prompt)
        if self._does("regenerate"):
            await self._think()
            await chat.rewind(to=reply.usage.prompt_tokens)
            await self._ask(chat, None)
        if prompt is not None and self._does("rewind"):
            await self._think()
            asked = sum(message["role"] == "user" for message in chat.messages)
            await chat.rewind(turns=min(asked, self._rng.randint(1, 2)))
            await self._ask(chat, REPHRASING + prompt)
        if self._does("fork"):
            await self._think()
            async with await chat.fork() as branch:
                await self._ask(branch, SIDE_QUESTION)
        return True

    async def _ask(self, chat: Conversation, prompt: str | None, patience: int | None = None) -> Reply:
        """Reads and times a reply, but no more than `patience` of its deltas."""
        sent, arrivals = time.perf_counter(), []
        async with chat.stream(prompt, seed=self._rng.getrandbits(63)) as stream:
            async for delta in stream:
                arrivals.append((time.perf_counter(), len(delta.tokens)))
                self._metrics.tokens += len(delta.tokens)
                if len(arrivals) == patience:
                    break
        self._metrics.reply(sent, arrivals, stream.reply.usage)
        return stream.reply

    def _does(self, habit: str) -> bool:
        does: bool = self._rng.random() < getattr(self._load.habits, habit)
        self._metrics.actions[habit] += does
        return does

    async def _think(self, pauses: bool = True) -> None:
        """Pauses. The time is drawn even without `pauses`, so that the arrival rate changes no later draw."""
        await anyio.sleep(self._rng.expovariate(1) * self._load.think * pauses)
