"""`kvactors demo`: several conversations at once, then a rewind and another path."""

import time
from collections.abc import Mapping

from rich.live import Live
from rich.table import Table
from rich.text import Text

import kvactors as kv
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import flags
from kvactors.cli.common import console, printable

_QUESTIONS = {
    "sky": "Why is the sky blue?",
    "tea": "How do I make a good cup of tea?",
    "trip": "Suggest a city for a weekend trip.",
    "python": "What is a Python generator?",
}


@flags.grouped(settings=flags.runtime)
def demo(model: flags.ModelArgument = flags.DEFAULT_MODEL, *, settings: SettingKeywords) -> None:
    """Stream several conversations at once, rewind one and take another path. Needs no input."""
    with kv.start(model, **settings) as rt:
        chats = {name: rt.spawn(name=name, max_tokens=64) for name in _QUESTIONS}
        trip = chats["trip"]
        devices = ", ".join(f"{d.name} ({d.engine} engine, {d.kernels} kernels)" for d in rt.stats().devices)
        _heading(f"{len(chats)} conversations at once: {rt.model} on {devices}")
        _show({chats[name]: question for name, question in _QUESTIONS.items()})

        _heading("One of them goes on")
        _show({trip: "What should I eat there?"})

        before, started = trip.kv_length, time.perf_counter()
        trip.rewind(turns=1)
        took = (time.perf_counter() - started) * 1000
        _heading(f"Rewound one turn in {took:.2f} ms: KV {before} -> {trip.kv_length} tokens. Another path")
        _show({trip: "What should I see there?"})
        console.print("\nNext: kvactors chat", style="bold")


def _heading(text: str) -> None:
    console.print(f"\n{printable(text)}", style="bold")


def _show(prompts: Mapping[kv.BlockingConversation, str]) -> None:
    started = time.perf_counter()
    pending = {chat: chat.submit(prompt) for chat, prompt in prompts.items()}

    def table() -> Table:
        grid = Table(box=None, expand=True, padding=(0, 1, 1, 0), show_header=False)
        grid.add_column(style="cyan", width=7)
        grid.add_column(ratio=1)
        grid.add_column(style="dim", width=8, justify="right")
        for chat, reply in pending.items():
            text = " ".join("".join(delta.text for delta in reply.deltas()).split())
            grid.add_row(
                chat.name,
                Text.assemble((prompts[chat], "italic"), "\n", printable(text)),
                f"KV {chat.kv_length}",
            )
        return grid

    with Live(get_renderable=table, console=console, refresh_per_second=12, transient=True):
        replies = [reply.result() for reply in pending.values()]
    seconds = time.perf_counter() - started
    console.print(table())
    tokens = sum(len(reply.tokens) for reply in replies)
    reused = sum(reply.usage.cached_tokens for reply in replies)
    asked = sum(reply.usage.prompt_tokens for reply in replies)
    speed = f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} tok/s"
    console.print(f"{speed}; {reused} of {asked} prompt tokens reused", style="green")
