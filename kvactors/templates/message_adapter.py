"""Puts a conversation's messages and tools into the shape that one chat template takes."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from kvactors._base.chat_messages import calls_of
from kvactors.history.transcript import Entry
from kvactors.parsers.call_forms import PLAIN
from kvactors.parsers.reply_format import CHANNELS, ReplyFormat
from kvactors.templates.escaping import escape
from kvactors.templates.features import TemplateFeatures
from kvactors.templates.role_order import RoleOrder
from kvactors.templates.template import ChatMessage, Template

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class TemplateContext(NamedTuple):
    """All that a template is given besides the messages."""

    args: Mapping[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    started: str | None = None
    """The time that the template takes for now, in ISO form."""


class MessageAdapter:
    """Every text that the adapter returns has its pasted markers escaped."""

    def __init__(self, source: str, form: ReplyFormat) -> None:
        self.template, self._form = Template(source, form.tokenizer), form
        self.features = TemplateFeatures(self.template, form)
        self._escape = partial(escape, tokenizer=form.tokenizer)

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
        arranged = RoleOrder(self.features, bool(variables.get("tools"))).arranged(messages, reply)
        return self.template.render(arranged, reply, variables)

    def prefilled(self, head: str, prefill: str, context: TemplateContext) -> str:
        """Returns the template's `head`, which opens a reply, with `prefill` where the answer begins.

        That is past any reasoning block, unless `prefill` has reasoning of its own.
        """
        text, (opener, closer, *_) = self._reply_text(prefill), self.features.thinking
        is_reasoning = head.rstrip().endswith(opener)
        if text.lstrip().startswith(opener):  # It takes the place of any block that the template opened.
            before, opened, inside = head.rpartition(opener)
            return (before if opened and inside.strip() in ("", closer) else head) + text
        if is_reasoning and closer in text:
            return head + text
        asking, given = self.features.heads(self.variables(context))
        if asking and given.startswith(asking.rstrip()) and self.features.reply_header.strip() in head:
            # Mere whitespace is left to the model if no text follows, as it belongs to its first token.
            more = given.removeprefix(asking.rstrip())
            if more.strip() or (text and given.startswith(asking)):
                return head.rstrip() + more + text
        if is_reasoning:
            head += f"\n{closer}\n\n" if head.endswith("\n") else closer
        return head + text

    def _reply_text(self, text: str) -> str:
        """Escapes an assistant's given text, but for the markers around its leading reasoning."""
        opener, closer, *_ = self.features.thinking
        before, opened, rest = text.partition(opener)
        if not opened or before.strip():
            if closer not in text or not self.features.opens_thinking:
                return str(self._escape(text))
            before, opened, rest = "", "", text
        thought, closed, content = rest.partition(closer)
        return f"{before}{opened}{self._escape(thought)}{closed}{self._escape(content)}"

    def _put_reply(self, message: dict[str, Any], entry: Entry, *, last: bool) -> None:
        """Puts a reply's content, reasoning and calls where this template shows them."""
        features, calls = self.features, calls_of(message)
        reasoning = message.pop("reasoning_content", None)
        fits = not calls or (features.shows_calls and (len(calls) == 1 or features.shows_several_calls))
        if entry.written and not (fits and (calls or reasoning)):
            # The template has no form for what the model wrote, so that goes back as it was written.
            message.pop("tool_calls", None)
            message["content"] = self._as_written(entry)
            return
        content = self._escape(entry.content) if reasoning else self._reply_text(entry.content)
        if not calls and self._form.reasoning is not CHANNELS:
            answer = self._as_written(entry).partition(features.thinking.closer)[2]
            if self._form.tokenizer.marker_pattern.search(answer):  # Such as those of an unread call
                content = answer.lstrip()
        if calls and content and features.reasoning_field:
            crowded = reasoning and not features.takes_reasoning_beside_text_and_calls
            if crowded or features.moves_text_behind_results:
                reasoning, content = "\n\n".join(filter(None, [reasoning, content])), ""
        if reasoning and features.reasoning_field:
            message[features.reasoning_field] = reasoning
        elif reasoning and features.keeps_inline_reasoning[last]:
            opener, closer, gap, _ = features.thinking
            if entry.written and not calls and not features.opens_thinking:
                content = self._as_written(entry)
            else:
                content = f"{opener}{gap[:1]}{reasoning}{gap[:1]}{closer}{gap}{content}"
        if calls and features.shows_calls and not (content and features.call_content is None):
            content = content or features.call_content
            for call in calls:
                function = call["function"]
                if features.needs_short_ids:
                    call["id"] = _short_id(call.get("id") or json.dumps(function))
                if features.arguments_as_text:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        elif calls:  # The template shows no calls, or, like DeepSeek R1's, none beside text.
            form = features.call_form or PLAIN
            content += "\n" * bool(content and form is PLAIN) + form.write(message.pop("tool_calls"))
        message["content"] = content

    def _put_call_id(self, message: dict[str, Any], unanswered: list[str]) -> None:
        """A result that names no call answers the first one that is left."""
        fallback = unanswered[0] if unanswered else "0" if self.features.needs_short_ids else None
        if (call_id := message.get("tool_call_id", fallback)) is not None:
            message["tool_call_id"] = _short_id(str(call_id)) if self.features.needs_short_ids else call_id
            if message["tool_call_id"] in unanswered:
                unanswered.remove(message["tool_call_id"])
            else:  # Gemma 4's template fails on a result for which it finds no name.
                message.setdefault("name", "")

    def _as_written(self, entry: Entry) -> str:
        """Returns a reply's text, in which only the markers that the model wrote as tokens are markers."""
        return "".join(part if index % 2 else self._escape(part) for index, part in enumerate(entry.written))


def _short_id(call_id: str) -> str:
    return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
