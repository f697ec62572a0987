"""Puts a conversation's messages and tools into the shape that one chat template takes."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any, NamedTuple

from kvactors._base.chat_messages import calls_of
from kvactors.history.transcript import Entry
from kvactors.parsers.call_forms import PLAIN
from kvactors.templates.escaping import escape
from kvactors.templates.features import TemplateFeatures
from kvactors.templates.role_order import RoleOrder
from kvactors.templates.template import ChatMessage, Template
from kvactors.tokenizer.tokenizer import Tokenizer

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class TemplateContext(NamedTuple):
    """All that a template is given besides the messages."""

    args: Mapping[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    started: str | None = None
    """The time that the template takes for now, in ISO form."""


class MessageAdapter:
    """Every text that its methods return has its pasted markers escaped."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.template, self._tokenizer = Template(source, tokenizer), tokenizer
        self.features = TemplateFeatures(self.template, tokenizer)

    def variables(self, context: TemplateContext) -> dict[str, Any]:
        variables = dict(context.args or {})
        if tools := context.tools:
            if self.features.needs_descriptions:
                tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
            variables["tools"] = tools
        elif variables.get("tools") is None:
            variables["tools"] = self.features.no_tools
        variables = dict(self._escape(variables))
        if context.started is not None:
            variables["strftime_now"] = datetime.fromisoformat(context.started).strftime
        return variables

    def messages(self, entries: Sequence[Entry], *, reply: bool) -> list[dict[str, Any]]:
        """Returns one message for each entry."""
        messages: list[dict[str, Any]] = []
        unanswered: list[str] = []
        called = False
        for index, entry in enumerate(entries):
            message = {"role": entry.role, **self._escape(entry.fields or {})}
            if entry.role == "assistant":
                self._put_reply(message, entry, last=not reply and index == len(entries) - 1)
                unanswered = [call["id"] for call in calls_of(message) if "id" in call]
                called = bool(calls_of(entry.fields))
            else:
                message["content"] = self._escape(entry.content)
            if entry.role == "tool":
                self._put_call_id(message, unanswered)
            # A result's name says nothing that its call does not.
            name = None if entry.role == "tool" and called else message.get("name")
            if name and message["content"] and entry.role not in self.features.named_roles:
                message["content"] = f"{name}: {message['content']}"
            messages.append(message)
        return messages

    def render(self, messages: Sequence[ChatMessage], reply: bool, variables: Mapping[str, Any]) -> str:
        """Renders what `messages` returned, in an order that the template takes."""
        arranged: list[ChatMessage] = []
        index = 0
        while index < len(messages):
            message, results = messages[index], []
            if len(calls := calls_of(message)) > 1 and self.features.call_shape:
                following = messages[index + 1 : index + 1 + len(calls)]
                results = list(takewhile(lambda each: each["role"] == "tool", following))
                arranged += self._with_results(message, results)
            else:
                arranged.append(message)
            index += 1 + len(results)
        order = RoleOrder(self.features, bool(variables.get("tools")))
        return self.template.render(order.arranged(arranged, reply), reply, variables)

    def reply_text(self, text: str) -> str:
        """Escapes an assistant's given text, but for the markers around its leading reasoning."""
        opening, closing, *_ = self.features.thinking
        before, opened, rest = text.partition(opening)
        if not opened or before.strip():
            if closing not in text or not self.features.opens_thinking:
                return str(self._escape(text))
            before, opened, rest = "", "", text
        thought, closed, content = rest.partition(closing)
        return f"{before}{opened}{self._escape(thought)}{closed}{self._escape(content)}"

    def answer_head(self, head: str, context: TemplateContext, *, spaced: bool) -> str:
        """Extends `head`, which opens a reply, to where content begins: past any reasoning.

        With `spaced`, it includes whitespace that a model would write as part of its first token.
        """
        asking, given = self.features.heads(self.variables(context))
        if asking and given.startswith(asking.rstrip()) and self.features.reply_header.strip() in head:
            more = given.removeprefix(asking.rstrip())
            if more.strip() or (spaced and given.startswith(asking)):
                return head.rstrip() + more
        opening, closing, *_ = self.features.thinking
        if head.rstrip().endswith(opening):
            return head + (f"\n{closing}\n\n" if head.endswith("\n") else closing)
        return head

    def _with_results(self, message: ChatMessage, results: list[ChatMessage]) -> list[ChatMessage]:
        """Arranges a message of several calls and its results, so that each result is seen with its call."""
        calls, features = calls_of(message), self.features
        if features.shows_several_calls and features.tells_results_apart:
            return [message, *results]
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        results = sorted(results, key=lambda each: places.get(each.get("tool_call_id"), len(calls)))
        if features.shows_several_calls:
            return [message, *results]
        # Each call gets a message, and its result comes next. The text stays with the first.
        arranged: list[ChatMessage] = []
        for place, call in enumerate(calls):
            arranged.append({**message, "tool_calls": [call]})
            if results and places.get(results[0].get("tool_call_id"), place) == place:
                arranged.append(results.pop(0))
            message = {"role": "assistant", "content": features.call_shape and features.call_shape[0]}
        return arranged + results

    def _put_reply(self, message: dict[str, Any], entry: Entry, *, last: bool) -> None:
        features, calls = self.features, calls_of(message)
        reasoning = message.pop("reasoning_content", None)
        fits = not calls or (features.call_shape and (len(calls) == 1 or features.shows_several_calls))
        if entry.written and not (fits and (calls or reasoning)):
            # The template has no form for what the model wrote, so that goes back as it was written.
            message.pop("tool_calls", None)
            message["content"] = self._as_written(entry)
            return
        content = self._escape(entry.content) if reasoning else self.reply_text(entry.content)
        answer = "" if calls else self._as_written(entry).partition(features.thinking.closer)[2]
        if self._tokenizer.marker_pattern.search(answer):  # Such as those of a call that was not read
            content = answer.lstrip()
        if calls and content and features.reasoning_field:
            crowded = reasoning and not features.takes_reasoning_beside_text_and_calls
            if crowded or features.moves_text_behind_results:
                reasoning, content = "\n\n".join(filter(None, [reasoning, content])), ""
        if reasoning and features.reasoning_field:
            message[features.reasoning_field] = reasoning
        elif reasoning and features.keeps_inline_reasoning[last]:
            opening, closing, gap, _ = features.thinking
            if entry.written and not calls and not features.opens_thinking:
                content = self._as_written(entry)
            else:
                content = f"{opening}{gap[:1]}{reasoning}{gap[:1]}{closing}{gap}{content}"
        if calls and features.call_shape:
            content = content or features.call_shape[0]
            self._put_calls(calls, as_text=features.call_shape[1])
        elif calls:  # The template leaves earlier calls to be given as text.
            form = features.call_form or PLAIN
            content += "\n" * bool(content and form is PLAIN) + form.write(message.pop("tool_calls"))
        message["content"] = content

    def _put_calls(self, calls: list[dict[str, Any]], *, as_text: bool) -> None:
        for call in calls:
            function = call["function"]
            if self.features.needs_short_ids:
                call["id"] = _short_id(call.get("id") or json.dumps(function))
            if as_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)

    def _put_call_id(self, message: dict[str, Any], unanswered: list[str]) -> None:
        """A result that names no call answers the first one that is left."""
        fallback = unanswered[0] if unanswered else "0" if self.features.needs_short_ids else None
        if (call_id := message.get("tool_call_id", fallback)) is not None:
            message["tool_call_id"] = _short_id(str(call_id)) if self.features.needs_short_ids else call_id
            if message["tool_call_id"] in unanswered:
                unanswered.remove(message["tool_call_id"])

    def _as_written(self, entry: Entry) -> str:
        return "".join(part if index % 2 else self._escape(part) for index, part in enumerate(entry.written))

    def _escape(self, value: Any) -> Any:
        return escape(value, self._tokenizer)


def _short_id(call_id: str) -> str:
    return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
