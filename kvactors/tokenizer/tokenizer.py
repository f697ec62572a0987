"""Turns text into ids and back, with control tokens kept apart from text."""

import codecs
import hashlib
import json
import re
import secrets
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from kvactors.errors import ModelError
from kvactors.tokenizer.windows import WINDOW, encode_in_windows

# A byte-level vocabulary spells printable Latin-1 bytes as themselves and the rest from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A template may assemble these from parts, or leave them for the model to write, and so never name them.
_MARKER = re.compile(r"<[|\uff5c].+>|</?(think|tool_call|tool_response)>|\[/?THINK]")
_BREAK = f"\ufdd0{secrets.token_hex(8)}"
"""A token that no text has. It stands for the marker before a text that is spelled out."""


class Tokenizer:
    """Wraps a Hugging Face tokenizer. Many threads can use it at once, and none waits for another."""

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        self.backend = backend
        self.config = config
        """tokenizer_config.json, with the chat template."""
        self.chats = bool(config.get("chat_template"))
        self._added = backend.get_added_tokens_decoder()
        self.controls = {added.content: token for token, added in self._added.items() if added.special}
        self.control_ids = frozenset(self.controls.values())
        self.control_pattern = any_of(self.controls)
        self.templates = _named_templates(config.get("chat_template"))
        """The source of each chat template, by name."""
        sources = "\n".join(self.templates.values())
        self.markers = self.controls | {
            added.content: token for token, added in self._added.items() if _is_marker(added.content, sources)
        }
        """The control tokens, and the added tokens that give a chat its structure, such as <think>."""
        self.marker_ids = frozenset(self.markers.values())
        self.marker_pattern = any_of(self.markers)
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level, self._byte_fallback = b"ByteLevel" in decoder, b"ByteFallback" in decoder
        self._pieces: dict[int, bytes] = {}
        self._anchor = self.encode("a", controls=False)
        framed = backend.encode("a").ids
        self.prefix: list[int] = framed[: framed.index(self._anchor[0])] if self._anchor else []
        """The ids that the model expects before plain text, such as a BOS token."""

    def __reduce__(self) -> tuple[Any, ...]:
        """The lookup tables are quicker to build again than to send to another process."""
        return type(self), (self.backend, self.config)

    @classmethod
    def load(cls, source: Path | Any) -> "Tokenizer":
        """Takes a folder, a `tokenizers.Tokenizer` or a transformers tokenizer. With None, no id has text."""
        if source is None:
            return cls(tokenizers.Tokenizer(tokenizers.models.BPE()), {})
        if isinstance(source, cls):
            return source
        if isinstance(source, Path):
            with _reading(path := source / "tokenizer.json"):
                backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
            with _reading(f"the tokenizer in {source}"):
                return cls(backend, _read_config(source))
        with _reading(f"the tokenizer from a {type(source).__name__}"):
            config = dict(getattr(source, "special_tokens_map", {}))
            config["chat_template"] = getattr(source, "chat_template", None)
            text = getattr(source, "backend_tokenizer", source).to_str()
            return cls(tokenizers.Tokenizer.from_str(text), config)

    def encode(self, text: str, *, controls: bool = True) -> list[int]:
        """With `controls=False`, a marker such as <|im_end|> is spelled out like any other text."""
        if len(text) > WINDOW:
            return self.encode_with_ends(text, controls=controls)[0]
        ids: list[int] = self._encoding(text, controls).ids
        return ids

    def encode_with_ends(
        self, text: str, *, controls: bool = True, after_marker: bool = False
    ) -> tuple[list[int], Sequence[int]]:
        """Returns the ids, and the offset in `text` at which each one ends.

        `after_marker` spells out a text that follows a marker, where some tokenizers put no space first.
        """
        if after_marker:
            literal = partial(self._literal_backend.encode_batch, add_special_tokens=False)
            ids, ends = encode_in_windows(lambda part: literal([part])[0], _BREAK + text)
            return ids[1:], array("q", (end - len(_BREAK) for end in ends[1:]))
        return encode_in_windows(partial(self._encoding, controls=controls), text)

    def spell(self, data: bytes, *, opening: bool = False) -> list[int]:
        """Returns ids that add exactly `data` to a text, even inside a character, and are never markers."""
        tokens = self.encode(data.decode(errors="ignore"), controls=False)
        if b"".join(map(self.piece, tokens)) in (data, b" " * opening + data):
            return tokens
        tokens = []
        while data:
            size = next((n for n in range(min(len(data), 64), 0, -1) if data[:n] in self._by_piece), 0)
            if size:
                tokens.append(self._by_piece[data[:size]])
            data = data[size or 1 :]
        return tokens

    def piece(self, token: int) -> bytes:
        """Returns the bytes that `token` adds in the middle of a text. A control token adds none."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def opening_piece(self, token: int) -> bytes:
        """Returns the bytes that `token` adds at the start of a text, where SentencePiece drops a space."""
        piece = self.piece(token)
        dropped = piece.startswith(b" ") and not self.backend.decode([token]).startswith(" ")
        return piece[1:] if dropped else piece

    def decode(self, tokens: Sequence[int], *, controls: bool = True, opening: bool = True) -> str:
        """Returns the text of `tokens`, less a last character that is incomplete."""
        parts = []
        for token in tokens:
            if token not in self.control_ids:
                parts.append(self.opening_piece(token) if opening else self.piece(token))
                opening = False
            elif controls:
                parts.append(self._added[token].content.encode())
        return codecs.utf_8_decode(b"".join(parts), "replace", False)[0]

    def split_at_markers(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """Returns the text that `tokens` add, split so that the markers are at the odd indices."""
        parts, start = [], 0
        if not self.marker_ids.isdisjoint(tokens):
            for index, token in enumerate(tokens):
                if token in self.marker_ids:
                    parts += [self.decode(tokens[start:index], opening=False), self._added[token].content]
                    start = index + 1
        return (*parts, self.decode(tokens[start:], opening=False))

    def content(self, tokens: Sequence[int]) -> str:
        """Returns a message's text. With no chat template, a message continues a text and keeps its space."""
        return self.decode(tokens, controls=False, opening=self.chats)

    def named(self) -> dict[str, str]:
        """Returns the texts of bos_token, eos_token and the like, for templates."""
        found = {key: value for key, value in self.config.items() if key.endswith("_token")}
        texts = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in found.items()
        }
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for tokenizers whose ids mean the same."""
        names = map(self.backend.id_to_token, range(self.backend.get_vocab_size()))
        return hashlib.sha256("".join([f"{name or ''}\0" for name in names]).encode()).hexdigest()[:32]

    def _encoding(self, text: str, controls: bool) -> Any:
        # Unlike encode, encode_batch lets go of the GIL.
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=False)
        if not controls and not self.marker_ids.isdisjoint(encoding.ids):
            (encoding,) = self._literal_backend.encode_batch([text], add_special_tokens=False)
        return encoding

    @cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        """A copy of the backend that spells markers out, which is a setting and not an option of one call."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([marker for marker in self.markers if marker not in self.controls])
        backend.add_tokens([tokenizers.AddedToken(_BREAK, normalized=False)])
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        tokens = range(self.backend.get_vocab_size())
        return {self.piece(token): token for token in tokens if token not in self.marker_ids}

    def _find_piece(self, token: int) -> bytes:
        name: str | None = self.backend.id_to_token(token)
        if name is None or token in self.control_ids:
            return b""
        if self._byte_level and all(char in _BYTE_OF for char in name):
            data = bytes(_BYTE_OF[char] for char in name)
            # An added token such as "café" is plain text, which the decoder would turn into broken bytes.
            is_text = token in self._added and data.decode(errors="ignore").encode() != data
            return name.encode() if is_text else data
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        text: str = self.backend.decode([*self._anchor, token])
        return text.removeprefix(self.backend.decode(self._anchor)).encode()


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for any of `texts`. Where several start at one place, it matches the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _is_marker(token: str, templates: str) -> bool:
    """Whether an added token gives a chat its structure. Runs of spaces and HTML tags are ordinary text."""
    bracketed = len(token) > 2 and not token[0].isalnum() and any(map(str.isalnum, token))
    return bool(templates and _MARKER.fullmatch(token)) or (bracketed and token in templates)


def _named_templates(given: Any) -> dict[str, str]:
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return dict(given) if isinstance(given, dict) else {"default": given} if given else {}


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise ModelError(f"Cannot read {what}: {error}") from None


def _read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        if (path := folder / name).exists():
            with _reading(path):
                config |= json.loads(path.read_bytes())
    if (path := folder / "chat_template.jinja").exists():
        config["chat_template"] = _read_template(path)
    if (path := folder / "additional_chat_templates" / "tool_use.jinja").exists():
        templates = _named_templates(config.get("chat_template"))
        config["chat_template"] = templates | {"tool_use": _read_template(path)}
    return config


def _read_template(path: Path) -> str:
    with _reading(path):
        template = path.read_text("utf-8-sig")
    if not template.strip():  # A chat model would otherwise be run as one that only continues text.
        raise ModelError(f"{path} is empty. Restore it, or delete it.")
    return template
