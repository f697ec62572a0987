"""Turns generated ids into deltas of text, holding back half characters and possible stop strings."""

import codecs
from collections.abc import Collection, Sequence
from typing import AnyStr

from msgspec.structs import replace

from kvactors.replies import Delta, TokenLogprob
from kvactors.tokenizer.tokenizer import Tokenizer


class DeltaStream:
    """Releases whole tokens only, so that a reply can be cut after any delta."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        earlier: Sequence[int],
        opening: bool,
        shown: Collection[int] = (),
        eos: Collection[int] = (),
    ) -> None:
        """`earlier` are the ids before the reply, which may end inside a character.

        A control token adds no text, unless it is among those `shown`. A stop string can name any
        but those in `eos`, which end the reply anyway.
        """
        self._tokenizer = tokenizer
        self._stops = [stop.encode() for stop in stops]
        named = {
            tokenizer.controls[name] for stop in stops for name in tokenizer.control_pattern.findall(stop)
        }
        self._hidden = named - {*shown, *eos}
        self._names = {token: tokenizer.decode([token]).encode() for token in (*shown, *self._hidden)}
        self._opening = opening
        self._held: list[tuple[int, bytes, TokenLogprob | None]] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(
            b"".join(self._names.get(token) or tokenizer.piece(token) for token in earlier[-4:])
        )
        self.stopped: str | None = None
        """The stop string that has been found."""

    def push(self, token: int, logprob: TokenLogprob | None) -> Delta | None:
        """Returns the text that `token` makes safe to show. Sets `stopped` if it completes a stop string."""
        piece = self._tokenizer.opening_piece(token) if self._opening else self._tokenizer.piece(token)
        self._opening = self._opening and token in self._tokenizer.control_ids
        piece = self._names.get(token, piece)
        # Most tokens need no holding back. Without stop strings, none is hidden either.
        if not (self._stops or self._held or self._utf8.getstate()[0]) and piece.isascii():
            return Delta(piece.decode(), [token], None if logprob is None else [logprob])
        self._held.append((token, piece, logprob))
        data = b"".join(piece for _, piece, _ in self._held)
        if found := [(at, stop) for stop in self._stops if (at := data.find(stop)) >= 0]:
            size, stop = min(found)
            self.stopped = stop.decode()
            self._cut(size)
            return self.flush()
        safe = len(data) - max((overlap(data, stop) for stop in self._stops), default=0)
        carried = self._utf8.getstate()[0]
        size = len(data)
        for count in range(len(self._held), 0, -1):
            text = carried + data[:size]
            if size <= safe and codecs.utf_8_decode(text, "replace", False)[1] == len(text):
                return self._release(count)
            size -= len(self._held[count - 1][1])
        return None

    def flush(self) -> Delta | None:
        """Releases whatever is still held, once the reply is over."""
        return self._release(len(self._held)) if self._held else None

    def _cut(self, size: int) -> None:
        """Keeps `size` bytes of the held tokens. The pieces of a split token carry its log-probability."""
        kept = []
        for token, piece, logprob in self._held:
            if len(piece) > size:
                for part in self._tokenizer.spell(piece[:size]):
                    kept.append((part, self._tokenizer.piece(part), logprob and replace(logprob, token=part)))
                break
            kept.append((token, piece, logprob))
            size -= len(piece)
        self._held = kept

    def _release(self, count: int) -> Delta:
        released, self._held = self._held[:count], self._held[count:]
        text = self._utf8.decode(b"".join(piece for token, piece, _ in released if token not in self._hidden))
        logprobs = [logprob for _, _, logprob in released if logprob is not None]
        return Delta(text, [token for token, _, _ in released], logprobs or None)


def overlap(data: AnyStr, stop: AnyStr) -> int:
    """Returns the length of the longest end of `data` that could grow into `stop`."""
    return next((n for n in range(min(len(data), len(stop) - 1), 0, -1) if data.endswith(stop[:n])), 0)
