"""Puts any ordinary history into an order of roles that a chat template takes.

Each repair depends only on a message and its neighbours, so a growing history keeps its KV.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from kvactors._base.chat_messages import calls_of
from kvactors.templates.features import TemplateFeatures
from kvactors.templates.template import ChatMessage

_GAP = "\n\n"
_GO_ON = "Continue."
"""What the user says between two replies. Asked nothing at all, a model answers that it was asked nothing."""


class RoleOrder:
    """Serves one rendering. A message's kind is its role, or "call" for an assistant's that calls tools."""

    def __init__(self, features: TemplateFeatures, has_tools: bool) -> None:
        self._features, self._has_tools = features, has_tools
        self._messages: list[ChatMessage] = []
        self._last = "start"
        """The kind of the last message. Later system messages do not count."""

    def arranged(self, messages: Sequence[ChatMessage], reply: bool) -> list[ChatMessage]:
        """Returns `messages` as the template takes them, before a new reply if `reply`."""
        for message in self._paired(messages):
            self._add(message)
        if reply and self._messages and not self._allows("assistant"):
            self._insert_question()
        roles = [message["role"] for message in self._messages]
        is_unasked = roles and "user" not in roles and (reply or {*roles} != {"system"})
        if is_unasked and self._features.needs_question:
            first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
            self._messages.insert(first, {"role": "user", "content": ""})
        return self._messages

    def _paired(self, messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
        """Yields `messages` so that, where one has several calls, each result is seen with its call."""
        features, index = self._features, 0
        while index < len(messages):
            message, calls, index = messages[index], calls_of(messages[index]), index + 1
            if len(calls) < 2 or (features.shows_several_calls and features.tells_results_apart):
                yield message
                continue
            places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
            results = [*takewhile(lambda each: each["role"] == "tool", messages[index : index + len(calls)])]
            results.sort(key=lambda each: places.get(each.get("tool_call_id"), len(calls)))
            index += len(results)
            if features.shows_several_calls:
                yield message
            else:  # Each call gets a message, and its result comes next. The text stays with the first.
                for place, call in enumerate(calls):
                    yield {**message, "tool_calls": [call]}
                    if results and places.get(results[0].get("tool_call_id"), place) == place:
                        yield results.pop(0)
                    message = {"role": "assistant", "content": features.call_content}
            yield from results

    def _add(self, message: ChatMessage) -> None:
        kind = "call" if calls_of(message) else message["role"]
        is_later_system = kind == "system" and self._last not in ("start", "system")
        if is_later_system and not self._features.takes_later_system:
            self._add({"role": "user", "content": message["content"]})
        elif is_later_system:
            self._messages.append(message)
        elif self._allows(kind):
            self._append(message, kind)
        elif kind == self._last == self._messages[-1]["role"] and kind in ("system", "user"):
            texts = filter(None, [self._messages[-1]["content"], message["content"]])
            self._messages[-1] = {**self._messages[-1], "content": _GAP.join(texts)}
        elif kind in ("system", "tool"):
            self._add({"role": "user", "content": "Tool result: " * (kind == "tool") + message["content"]})
        else:
            if kind == "user":
                self._append({"role": "assistant", "content": ""}, "assistant")
            else:
                self._insert_question()
            self._append(message, kind)

    def _allows(self, kind: str) -> bool:
        return self._features.allows(self._last, kind, self._has_tools)

    def _insert_question(self) -> None:
        self._append({"role": "user", "content": "" if self._last in ("start", "system") else _GO_ON}, "user")

    def _append(self, message: ChatMessage, kind: str) -> None:
        if kind == "assistant" and not message["content"] and not self._features.takes_empty_reply:
            message = {**message, "content": " "}
        self._messages.append(message)
        self._last = kind
