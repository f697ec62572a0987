"""A position in a text that is still being written.

Whatever reads through a cursor is a generator, which yields whenever it needs more text. So its result
depends on the text alone, and not on the pieces in which the text arrived.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvactors.tokenizer.detokenizer import overlap
from kvactors.tokenizer.tokenizer import any_of

T = TypeVar("T")
Parsing = Generator[None, None, T]

# A control token counts as a marker, and the same characters from ordinary tokens do not. To tell them
# apart in one string, a control token's first character is swapped for a surrogate, which no text holds.
_FLAG = {ord("<"): 0xD800, ord("["): 0xD801}
_UNFLAG = {flag: character for character, flag in _FLAG.items()}
FLAGS = "\ud800\ud801"
_any_of = functools.lru_cache(256)(any_of)


class Malformed(Exception):
    """The text is not what the reader expects, or ends too soon."""


def flagged(name: str) -> str:
    """Returns the text that stands for the control token `name` in a cursor."""
    return name[0].translate(_FLAG) + name[1:]


class Cursor:
    def __init__(self, text: str = "", flag: Callable[[str], str] = str, *, final: bool = False) -> None:
        """`flag` gives a marker as it would stand in `text`, with its control tokens flagged."""
        self.text, self._flag, self.at = text, flag, 0
        self.final = final
        """Whether the text is complete."""
        self.ended = False
        """Whether the writer ended it, as opposed to being cut off."""
        self.python = False
        """Whether a string in double quotes has Python's escapes, and not just JSON's."""

    def plain(self, start: int, end: int) -> str:
        text = self.text[start:end]
        return text if text.isascii() else text.translate(_UNFLAG)

    def find(
        self, start: int, markers: Sequence[str], passed: Callable[[int], object] | None = None
    ) -> Parsing[tuple[int, str]]:
        """Returns the place of the first of `markers`, and which it is. Without one, the text's end and "".

        While it waits, it calls `passed` with the offset before which no marker can begin.
        """
        wanted = {self._flag(marker): marker for marker in markers if marker}
        pattern = _any_of(tuple(wanted))
        while not (match := pattern.search(self.text, start)):
            if self.final:
                return len(self.text), ""
            unsure = max((overlap(self.text, each) for each in wanted), default=0)
            start = max(start, len(self.text) - unsure)
            if passed:
                passed(start)
            yield
        return match.start(), wanted[match[0]]

    def peek(self, start: int, *markers: str) -> Parsing[tuple[int, str]]:
        """Returns where the text goes on after any space at `start`, and the first of `markers` there."""
        while True:
            while self.text[start : start + 1].isspace():
                start += 1
            if start < len(self.text) or self.final:
                break
            yield
        for marker in filter(None, markers):
            wanted = self._flag(marker)
            while not self.final and len(rest := self.text[start : start + len(wanted)]) < len(wanted):
                if not wanted.startswith(rest):
                    break
                yield
            if self.text.startswith(wanted, start):
                return start, marker
        return start, ""

    def sees(self, *markers: str) -> Parsing[str]:
        """Returns the one of `markers` that comes next, or "". It does not move."""
        return (yield from self.peek(self.at, *markers))[1]

    def take(self, *markers: str) -> Parsing[str]:
        """Moves past the one of `markers` that comes next, and returns it. Returns "" if none does."""
        start, found = yield from self.peek(self.at, *markers)
        if found:
            self.at = start + len(found)
        return found

    def expect(self, *markers: str) -> Parsing[None]:
        if not (yield from self.take(*markers)):
            raise Malformed

    def comes(self, *markers: str) -> Parsing[bool]:
        """Returns whether one of `markers` comes next, or else the end that the writer gave the text."""
        start, found = yield from self.peek(self.at, *markers)
        return bool(found) or (start == len(self.text) and self.ended)

    def word(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Moves past the next match of `pattern`, which is one class of characters repeated."""
        start, _ = yield from self.peek(self.at)
        while (match := pattern.match(self.text, start)) and match.end() == len(self.text) and not self.final:
            yield
        if not match:
            raise Malformed
        self.at = match.end()
        return match[0].rstrip()

    def characters(self, count: int) -> Parsing[str]:
        """Returns the next `count` characters, or as many as the text has. It does not move."""
        while len(self.text) < self.at + count and not self.final:
            yield
        return self.plain(self.at, self.at + count)
