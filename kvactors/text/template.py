"""The chat template: messages to text, cut where each message's content ends."""

import itertools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvactors.errors import InvalidRequest, ModelError
from kvactors.text.tokenizer import Tokenizer

ChatMessage = Mapping[str, Any]

# Random runs of Unicode noncharacters: no text holds them, and no template filter touches them.
_ESCAPE, _MARK = ("".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(10)) for _ in range(2))
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")
_MARKED = re.compile(f"{_MARK}([0-9]+){_MARK}")
_COMPLETION = "{{ prefix }}{% for message in messages %}{{ message.content }}{% endfor %}"


class Template:
    """Renders *escaped* text, in which a control marker can only have come from the template itself."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        sources = tokenizer.config.get("chat_template") or _COMPLETION
        if isinstance(sources, str):
            sources = {"default": sources}
        elif isinstance(sources, list):
            sources = {source["name"]: source["template"] for source in sources}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= tokenizer.named() | {
            "raise_exception": _raise,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "prefix": tokenizer.decode(tokenizer.prefix),
        }
        try:
            self._templates = {
                name: environment.from_string(_portable(text)) for name, text in sources.items()
            }
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template does not parse: {error}") from None

    def segments(
        self, messages: Sequence[ChatMessage], *, reply: bool, args: ChatMessage | None
    ) -> list[str]:
        """The rendered text in len(messages) + 1 parts; part i ends where message i's content does.

        The ends are found by rendering again with a mark after each content. A mark can disturb a
        template that trims content or tests it for emptiness, so placements are tried until one does not.
        """
        messages, args = self.escape(messages), self.escape(args or {})
        plain = self._render(messages, reply, args)
        for mark_empty, inside_space in itertools.product((True, False), (False, True)):
            marked = [_marked(message, i, mark_empty, inside_space) for i, message in enumerate(messages)]
            parts = _MARKED.split(self._render(marked, reply, args))
            if (text := "".join(parts[::2])) == plain:
                break
        found = dict(zip(map(int, parts[1::2]), itertools.accumulate(map(len, parts[::2])), strict=False))
        # A message that the template leaves out, or moves behind a later one, gets an empty part.
        limit, ends = len(text), {}
        for index in sorted(found, reverse=True):
            if found[index] <= limit:
                limit = ends[index] = found[index]
        cuts = [0, *itertools.accumulate((ends.get(i, 0) for i in range(len(messages))), max), len(text)]
        return [text[start:end] for start, end in itertools.pairwise(cuts)]

    def closing(self, text: str) -> str:
        """The start of `text` that ends the message before it: up to the first marker, with its spaces."""
        marker = self.tokenizer.control_pattern.search(text)
        return text[: len(text) - len(text[marker.end() :].lstrip())] if marker else ""

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.tokenizer.control_pattern.sub(
                lambda m: _ESCAPE + m[0].encode().hex() + _ESCAPE, value
            )
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of escaped text, and the offset at which each ends once `text` is unescaped."""
        if _ESCAPE not in text:
            return self.tokenizer.encode_with_ends(text)
        tokens, ends, offset = [], [], 0
        for index, part in enumerate(re.split(f"({self.tokenizer.control_pattern.pattern})", text)):
            part = unescape(part)
            ids, part_ends = self.tokenizer.encode_with_ends(part, controls=index % 2 == 1)
            if index % 2 == 0 and not self.tokenizer.control_ids.isdisjoint(ids):
                # Some vocabularies list their markers as ordinary pieces too.
                ids = self.tokenizer.spell(part.encode())
                part_ends = [len(part) * (n + 1) // len(ids) for n in range(len(ids))]
            tokens += ids
            ends += [offset + end for end in part_ends]
            offset += len(part)
        return tokens, ends

    def _render(self, messages: Sequence[ChatMessage], reply: bool, args: ChatMessage) -> str:
        name = "tool_use" if args.get("tools") and "tool_use" in self._templates else "default"
        try:
            return self._templates[name].render(
                {**args, "messages": messages, "add_generation_prompt": reply}
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"The model's chat template refuses these messages: {error}") from None


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def _marked(message: ChatMessage, index: int, mark_empty: bool, inside_space: bool) -> ChatMessage:
    content = message["content"]
    if not content and not mark_empty:
        return message
    at = len(content.rstrip() if inside_space else content)
    return {**message, "content": f"{content[:at]}{_MARK}{index}{_MARK}{content[at:]}"}


def _portable(source: str) -> str:
    """Without transformers' generation tag, which only marks text for training."""
    return re.sub(
        r"(\{%-?\s*)(end)?generation(\s*-?%\})", lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], source
    )


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
