"""What a virtual user says, and the scenario that is used when there is no file."""

import random
from typing import Annotated, Any

import msgspec

Said = dict[str, Any]
"""A message: its role, its content, and a recorded call's `tool_calls` or a result's `tool_call_id`."""


class Script(msgspec.Struct, frozen=True):
    turns: Annotated[list[Annotated[list[Said], msgspec.Meta(min_length=1)]], msgspec.Meta(min_length=1)]
    """The messages that come before each reply. Calls at a turn's start replace the model's last reply."""
    opening: list[Said] = []
    """What the conversation starts with, such as a system prompt."""
    tools: list[dict[str, Any]] = []


_SYSTEM = (
    "You work at the help desk of a town library. Visitors ask about their hobbies and projects. "
    "Answer in plain words, keep to what was asked, and say so when you do not know."
)
_TOPICS = (
    "baking bread", "growing tomatoes", "repairing a bicycle", "learning Spanish", "keeping bees",
    "playing chess", "watching birds", "knitting socks", "writing a novel", "building a shed",
    "running a marathon", "programming in Python", "brewing tea", "drawing portraits", "sailing",
    "tracing a family tree", "playing the cello", "photographing stars", "making pottery", "camping",
)  # fmt: skip
_OPENERS = (
    "I have {n} weeks for {topic}. Where do I start?",
    "My friend is {n} and asks about {topic}. What do I say?",
    "Is {n} minutes a day enough for {topic}?",
    "What can I buy for {topic} with {n} dollars?",
)
_FOLLOW_UPS = (
    "What do beginners get wrong?",
    "Give me an example.",
    "How will I know that it works?",
    "What comes after that?",
    "Sum that up in one line.",
    "Is there a cheaper way?",
)


def builtin_scripts(count: int, seed: int = 0) -> list[Script]:
    """Returns scripts for visitors to a help desk, who share a system prompt and take three turns each."""
    rng, scripts = random.Random(seed), []
    for _ in range(count):
        first = rng.choice(_OPENERS).format(n=rng.randint(10, 99), topic=rng.choice(_TOPICS))
        turns = [[{"role": "user", "content": text}] for text in (first, *rng.sample(_FOLLOW_UPS, 2))]
        scripts.append(Script(turns, [{"role": "system", "content": _SYSTEM}]))
    return scripts
