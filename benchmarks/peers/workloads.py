"""The workloads. Each is written once, for any driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any, Literal

from .drivers import Decoding
from .prompts import EDITS, QUOTES
from .stage import Stage, Stopwatch
from .text import shared_length


@dataclass(frozen=True)
class Outcome:
    value: float
    replies: list[list[int]] = field(default_factory=list)
    """Kept where speculation is measured, since its gain depends on the text."""


@dataclass(frozen=True)
class Workload:
    name: str
    definition: str
    unit: Literal["tok/s", "s", "ms"]
    run: Callable[[Stage], Outcome]
    without: tuple[str, ...] = ()
    """Runtimes that sit it out."""
    speculative: bool = False
    """Whether it runs with speculation as well as without."""
    laps: bool = False
    """Whether one process can time it again on the same conversations."""
    room: int | None = None
    """In place of the model's own room."""
    before: Callable[[Stage], None] | None = None
    """Runs in an earlier process than `run`."""


def decode(stage: Stage, *, width: int, context: int, decoding: Decoding) -> Outcome:
    chats, watch = stage.primed(width, context), Stopwatch()
    with watch.lap():
        stage.generate([(chat, []) for chat in chats], decoding)
    return Outcome(width * decoding.tokens / watch.total)


def prefill(stage: Stage, *, length: int) -> Outcome:
    # A second conversation keeps llama.cpp on flash attention, its quicker setting for a prompt,
    # and takes the first step after the reset off the clock.
    stage.clear(2)
    stage.prefill([(stage.driver.open(), stage.text.passage(2))])
    chat, prompt, watch = stage.driver.open(), stage.text.passage(length), Stopwatch()
    with watch.lap():
        stage.generate([(chat, prompt)], Decoding(1))
    return Outcome(watch.total)


def crowd(stage: Stage, *, announced: bool = False) -> Outcome:
    stage.clear(16, related=True)
    system, watch = stage.text.passage(400), Stopwatch()
    turns = [[stage.text.passage(30) for _ in range(16)] for _ in range(3)]
    turns[0] = [system + message for message in turns[0]]
    with watch.lap():
        if announced:
            # Whole blocks only: genai misses its cache on the turn after sharing a partial block.
            first, shared = stage.driver.open(), 384
            stage.prefill([(first, system[:shared])])
            stage.driver.rewind(first, shared)
            chats = [first, *(stage.driver.fork(first) for _ in range(15))]
            turns[0] = [message[shared:] for message in turns[0]]
        else:
            chats = [stage.driver.open() for _ in range(16)]
        for messages in turns:
            stage.generate(list(zip(chats, messages, strict=True)), Decoding(32))
    return Outcome(watch.total)


def town(stage: Stage) -> Outcome:
    stage.clear(20, related=True)
    setting, watch = stage.text.passage(256), Stopwatch()
    chats = [stage.driver.open() for _ in range(20)]
    stage.prefill([(chat, setting + stage.text.passage(40)) for chat in chats])
    # Fixed text stands for what was said, so that every runtime reads the same ids.
    said = [stage.text.passage(12) for _ in chats]
    heard = [[token for line in said if line is not own for token in line] for own in said]
    with watch.lap():
        stage.generate(list(zip(chats, heard, strict=True)), Decoding(12, 0.7))
    return Outcome(watch.total)


def _long_log(stage: Stage) -> Any:
    """A conversation of 2,060 tokens."""
    (chat,) = stage.primed(1, 2048)
    stage.prefill([(chat, stage.text.passage(10))])
    return chat


def edit(stage: Stage) -> Outcome:
    chat, watch = _long_log(stage), Stopwatch()
    # A prefix cache's cost depends on where in a 32-token block the cut falls, so the cuts span one.
    for dropped in range(4, 33, 4):
        tokens = stage.text.passage(16)
        with watch.lap():
            stage.driver.rewind(chat, 2060 - dropped)
            stage.generate([(chat, tokens)], Decoding(1))
        stage.driver.rewind(chat, 2058 - dropped)
        stage.prefill([(chat, stage.text.passage(dropped + 1))])
    return Outcome(1000 * median(watch.laps))


def fork(stage: Stage) -> Outcome:
    stage.clear(9, related=True)
    trunk, watch = stage.driver.open(), Stopwatch()
    stage.prefill([(trunk, stage.text.passage(999))])
    messages = [stage.text.passage(12) for _ in range(8)]
    with watch.lap():
        stage.generate([(stage.driver.fork(trunk), message) for message in messages], Decoding(32))
    return Outcome(watch.total)


def overflow(stage: Stage) -> Outcome:
    stage.clear(3)
    groups, watch = [[stage.driver.open() for _ in range(3)] for _ in range(4)], Stopwatch()
    for group in groups:
        stage.prefill([(chat, stage.text.passage(499)) for chat in group])
    for group in groups:
        turns = [(chat, stage.text.passage(20)) for chat in group]
        with watch.lap():
            stage.generate(turns, Decoding(24))
    return Outcome(watch.total)


def save_log(stage: Stage) -> None:
    stage.driver.save(_long_log(stage), stage.saved)


def resume(stage: Stage) -> Outcome:
    stage.clear(1)
    watch = Stopwatch()
    with watch.lap():
        stage.generate([(stage.driver.load(stage.saved), [])], Decoding(1))
    return Outcome(1000 * watch.total)


# Replies end where the model ends them: text forced past that point tends to loop, which flatters drafts.
_REVISION = Decoding(48, stop_at_eos=True)


def regenerate(stage: Stage) -> Outcome:
    stage.clear(1)
    replies, watch = [], Stopwatch()
    for request, edited in EDITS:
        chat, before, after = stage.driver.open(), *map(stage.text.first_turn, (request, edited))
        stage.generate([(chat, before)], _REVISION)
        kept = shared_length(before, after)
        with watch.lap():
            stage.driver.rewind(chat, kept)
            replies += stage.generate([(chat, after[kept:])], _REVISION)
    return _rate(replies, watch)


def quote(stage: Stage) -> Outcome:
    stage.clear(1)
    replies, watch = [], Stopwatch()
    for source, request in QUOTES:
        chat, prompt = stage.driver.open(), stage.text.first_turn(f"{source}\n\n{request}")
        known = shared_length(prompt, stage.text.first_turn(source))
        stage.prefill([(chat, prompt[:known])])
        stage.driver.rewind(chat, known)
        with watch.lap():
            replies += stage.generate([(chat, prompt[known:])], _REVISION)
    return _rate(replies, watch)


def open_chat(stage: Stage) -> Outcome:
    stage.clear(1)
    replies, watch = [], Stopwatch()
    for seed, question in enumerate(stage.questions):
        chat, length = stage.driver.open(), 0
        for message in question:
            tokens = stage.text.next_turn(message) if length else stage.text.first_turn(message)
            # Prefill is left out because it would dilute whatever speculation costs.
            stage.prefill([(chat, tokens)])
            with watch.lap():
                # Sampled, because a small model's greedy chat loops.
                replies += stage.generate([(chat, [])], Decoding(32, 0.7, seed=seed, stop_at_eos=True))
            watch.laps[-1] -= stage.driver.excused
            length += len(tokens) + 1 + len(replies[-1])
            stage.driver.rewind(chat, length)  # The next turn brings its own end-of-turn marker.
    return _rate(replies, watch)


def _rate(replies: list[list[int]], watch: Stopwatch) -> Outcome:
    return Outcome(sum(map(len, replies)) / watch.total, replies)


# In running order. Those that share primed conversations are neighbours.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "solo",
            "1 conversation, 128 in, 64 out; decode rate",
            "tok/s",
            partial(decode, width=1, context=128, decoding=Decoding(64)),
            laps=True,
        ),
        Workload(
            "batch-greedy",
            "16 conversations, 128 in, 24 out; decode rate",
            "tok/s",
            partial(decode, width=16, context=128, decoding=Decoding(24)),
            laps=True,
        ),
        Workload(
            "batch-sampled",
            "the same at temperature 0.8 with top-p 0.95",
            "tok/s",
            partial(decode, width=16, context=128, decoding=Decoding(24, 0.8, 0.95)),
            laps=True,
        ),
        Workload(
            "prefill",
            "1 conversation, 512 in; time to the first token",
            "s",
            partial(prefill, length=512),
        ),
        Workload(
            "crowd",
            "16 start together with one 400-token system prompt; 3 turns of 30 in, 32 out",
            "s",
            crowd,
        ),
        Workload(
            "crowd-announced",
            "the same, but the application computes the system prompt first, on the clock, and forks it",
            "s",
            partial(crowd, announced=True),
            without=("llama.cpp",),  # llama.cpp's driver does this in crowd already.
        ),
        Workload(
            "town",
            "20 agents with 256 tokens in common and 40 of their own; each hears 19 times 12, says 12",
            "s",
            town,
        ),
        Workload("fork", "8 branches of a 1,000-token log, 12 in, 32 out", "s", fork),
        Workload(
            "deep",
            "1 conversation, 2,048 in, 48 out; decode rate",
            "tok/s",
            partial(decode, width=1, context=2048, decoding=Decoding(48)),
            laps=True,
        ),
        Workload(
            "edit",
            "rewind a 2,060-token log by 4 to 32, 16 in; median time to the first token",
            "ms",
            edit,
        ),
        Workload(
            "resume",
            "first token of a saved 2,060-token log in a new process, model already loaded",
            "ms",
            resume,
            before=save_log,
        ),
        Workload(
            "overflow",
            "12 logs of 500 tokens, room for 4; each takes a turn of 20 in, 24 out, three at a time",
            "s",
            overflow,
            room=2304,  # Four logs of 544, rounded up to llama.cpp's multiple of 256.
        ),
        Workload(
            "long-prefill",
            "1 conversation, 8,000 in; time to the first token",
            "s",
            partial(prefill, length=8000),
            room=16_384,
        ),
        Workload(
            "long-decode",
            "1 conversation, 8,000 in, 48 out; decode rate",
            "tok/s",
            partial(decode, width=1, context=8000, decoding=Decoding(48)),
            laps=True,
        ),
        Workload(
            "revise-regenerate",
            "rewind, change a word of the request, and regenerate up to 48 tokens; 4 requests",
            "tok/s",
            regenerate,
            speculative=True,
        ),
        Workload(
            "revise-quote",
            "ask for a paragraph that is in the context, up to 48 tokens; 3 requests",
            "tok/s",
            quote,
            speculative=True,
        ),
        Workload(
            "chat",
            "open-ended questions, one at a time, temperature 0.7, up to 32 out a turn; decode rate",
            "tok/s",
            open_chat,
            speculative=True,
        ),
    )
}
