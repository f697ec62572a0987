"""One rendering of a conversation: where each message ends in it, and what the template left out."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from kvactors._base.chat_messages import calls_of
from kvactors._base.notices import log_once
from kvactors.errors import InvalidRequest
from kvactors.history.transcript import REPLY_PARTS, Entry
from kvactors.templates.escaping import sentinel
from kvactors.templates.message_adapter import MessageAdapter, TemplateContext
from kvactors.templates.template import ChatMessage

_MARK = sentinel()
_MARKED = re.compile(f"{_MARK}([0-9]+?){_MARK}")
_CALLS = 10**7
"""The label of call `n` of message `i` is `(n + 1) * _CALLS + i`. That of its content is `i`."""
_PLACED = {"assistant": ("name", *REPLY_PARTS), "tool": ("name", "tool_call_id")}
"""The fields that the adapter finds a place for. In other roles, that is only the name."""
_USER = {"role": "user", "content": "a"}
_ANCHOR = 16
"""Where marks disturbed the template, this many characters before a mark find its place."""


class SplitRendering:
    """Messages are found by rendering again, with a mark after each content and each call's name."""

    def __init__(
        self,
        adapter: MessageAdapter,
        entries: Sequence[Entry],
        context: TemplateContext,
        *,
        reply: bool,
        stops: re.Pattern[str],
    ) -> None:
        """`stops` matches the markers at which the model ends a reply."""
        self._adapter, self._entries, self._reply = adapter, entries, reply
        self._messages, self._variables = adapter.messages(entries, reply=reply), adapter.variables(context)
        # Equal questions get equal marks, as some templates find the last one by comparing.
        first: dict[str, int] = {}
        self._labels = [
            first.setdefault(e.content, i) if e.role == "user" else i for i, e in enumerate(entries)
        ]
        self._text = text = self._render(self._messages, reply)
        self._places = self._find_marks()
        ends = accumulate(reversed([*self._ends_backwards(stops)]), max)
        self.segments = [text[start:end] for start, end in pairwise([0, *ends, len(text)])]
        """The escaped text in len(entries) + 1 parts. Part i ends with message i's content or calls."""

    def refuse_losses(self, first_new: int) -> None:
        """Raises if the model would not see a message from `first_new` on, or one that it has seen so far."""
        for index, (entry, message) in enumerate(zip(self._entries, self._messages, strict=True)):
            if index < first_new and (entry.role == "assistant" or entry.body == entry.stop):
                continue
            calls = calls_of(message)
            for number, call in enumerate(calls):
                if (number + 1) * _CALLS + index not in self._places:
                    name = call["function"]["name"]
                    raise _loss("has no form for tool_calls", name)
            if self._labels[index] in self._places or not (message["content"] or "").strip():
                continue
            if calls:
                # Models do write such text, so a client that sends it back is not refused.
                log_once("The model's chat template leaves out the content of a message that has tool_calls.")
            elif not self._is_ever_shown(index):
                raise _loss(f"leaves out a {entry.role!r} message in this place", entry.content)
        for entry in self._entries[first_new:]:
            for key in (entry.fields or {}).keys() - _PLACED.get(entry.role, ("name",)):
                if key not in self._adapter.template.source:
                    log_once(f"The model's chat template ignores the field {key!r:.80} of a message.")

    def _is_ever_shown(self, index: int) -> bool:
        """Some templates show a system prompt only once there is a user's message, or while it is last."""
        messages, reply, sought = self._messages, self._reply, self._messages[index]
        roles = [message["role"] for message in messages]
        if sought["role"] == "system":
            last = max((i for i, role in enumerate(roles) if role == "user"), default=len(roles))
            later = [message for message in messages[last:] if message["role"] == "system"]
            messages, reply = [*messages[:last], *later, _USER], True
        changed = [message | {"content": _MARK} if message is sought else message for message in messages]
        text = self._render(messages, reply)
        try:
            return self._render(changed, reply) != text
        except InvalidRequest:
            return True

    def _render(self, messages: Sequence[ChatMessage], reply: bool) -> str:
        return self._adapter.render(messages, reply, self._variables)

    def _find_marks(self) -> dict[int, list[int]]:
        """Returns each label's offsets in the text. Blank content gets no mark if that changes the text."""
        blank = any(not (m["content"] or "").strip() and not calls_of(m) for m in self._messages)
        for mark_blank in (True, False) if blank else (False,):
            marked = [_marked(*pair, mark_blank) for pair in zip(self._messages, self._labels, strict=True)]
            parts = _MARKED.split(self._render(marked, self._reply))
            if "".join(parts[::2]) == self._text:
                break
        places: dict[int, list[int]] = {}
        for label, offset in zip(parts[1::2], _aligned(parts[::2], self._text), strict=False):
            places.setdefault(int(label), []).append(offset)
        return places

    def _ends_backwards(self, stops: re.Pattern[str]) -> Iterator[int]:
        """Yields each message's end, last first: 0 for one that is left out or moved behind a later one."""
        text, limit = self._text, len(self._text)
        unused = {label: list(offsets) for label, offsets in self._places.items()}
        for index in reversed(range(len(self._messages))):
            message, offsets, end = self._messages[index], unused.get(self._labels[index], []), -1
            while offsets and not 0 <= end <= limit:
                end = offsets.pop()
            if 0 <= end <= limit:
                # The mark stands before the content's last spaces, in case the template trims them.
                spaces = message["content"][len(message["content"].rstrip()) :]
                end += len(spaces) if text.startswith(spaces, end, limit) else 0
            else:
                end = -1
            if (calls := calls_of(message)) and (named := self._places.get(len(calls) * _CALLS + index)):
                stop = stops.search(text, named[0], limit)
                unended = limit if limit == len(text) and not self._reply else min(named[0], limit)
                end = max(end, stop.start() if stop else unended)
            if end >= 0:
                limit = end
            yield max(end, 0)


def _marked(message: dict[str, Any], label: int, mark_blank: bool) -> ChatMessage:
    content, calls = message["content"] or "", calls_of(message)
    at = len(content.rstrip())
    if at or (mark_blank and not calls):
        message = message | {"content": f"{content[:at]}{_MARK}{label}{_MARK}{content[at:]}"}
    if calls:
        names = (f"{c['function']['name']}{_MARK}{n * _CALLS + label}{_MARK}" for n, c in enumerate(calls, 1))
        renamed = [c | {"function": c["function"] | {"name": n}} for c, n in zip(calls, names, strict=True)]
        message = message | {"tool_calls": renamed}
    return message


def _aligned(parts: Sequence[str], text: str) -> Iterator[int]:
    """Yields where each of `parts` ends in `text`. They add up to it, unless marks disturbed the template."""
    offset = 0
    for part in parts:
        if text.startswith(part, offset):
            offset += len(part)
        elif (found := text.find(anchor := part.rstrip()[-_ANCHOR:], offset)) >= 0:
            offset = found + len(anchor)
        yield offset


def _loss(cause: str, lost: str) -> InvalidRequest:
    return InvalidRequest(f"The model's chat template {cause}, so the model would not see {lost[:64]!r}.")
