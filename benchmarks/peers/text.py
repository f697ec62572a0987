"""The token ids that workloads send: passages of English prose, and chat turns."""

import json
import random
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

PARAGRAPHS = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").strip().split("\n\n")


class Text:
    """One model's tokenizer and chat template. The same seed gives every runtime the same ids."""

    def __init__(self, source: Path, seed: int) -> None:
        self._tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
        config = json.loads((source / "tokenizer_config.json").read_text(encoding="utf-8"))
        self._template = ImmutableSandboxedEnvironment().from_string(config["chat_template"])
        self.eos: int = self._tokenizer.token_to_id(config["eos_token"])
        self._prose = self.encode("\n\n".join(PARAGRAPHS) + "\n\n")
        # One start for each distinct pair of opening tokens, so that no passage can hit another's cache.
        starts = {tuple(self._prose[i : i + 2]): i for i in range(len(self._prose) - 1)}
        self._all_starts = random.Random(seed).sample(list(starts.values()), len(starts))
        self._starts: list[int] = []

    def use_part(self, part: int, parts: int) -> None:
        """Takes passages from one of `parts` separate sets, whatever was taken from the others."""
        self._starts = self._all_starts[part::parts]

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def passage(self, length: int) -> list[int]:
        """Running prose that shares at most its first token with any earlier passage."""
        start = self._starts.pop()
        return [self._prose[(start + i) % len(self._prose)] for i in range(length)]

    def first_turn(self, message: str) -> list[int]:
        """A conversation up to the point where the assistant answers `message`."""
        return self.encode(self._render(message))

    def next_turn(self, message: str) -> list[int]:
        """What follows a reply: its end-of-turn marker, `message`, and the assistant's header."""
        return self.encode(self._render("", "\0", message).partition("\0")[2])

    def _render(self, *contents: str) -> str:
        messages = [{"role": "assistant" if i % 2 else "user", "content": c} for i, c in enumerate(contents)]
        return self._template.render(messages=messages, add_generation_prompt=True)


def repetition(tokens: list[int]) -> float:
    """The share of four-token runs that occur earlier in `tokens`: near 0 in prose, near 1 in a loop."""
    runs = [tuple(tokens[i : i + 4]) for i in range(len(tokens) - 3)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def shared_length(*logs: list[int]) -> int:
    """The length of the prefix that all the logs have."""
    columns = zip(*logs, strict=False)
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), min(map(len, logs)))
