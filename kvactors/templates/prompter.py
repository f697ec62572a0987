"""What one verb does to a log: which tools it offers, what it adds, and what leaves to make room."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from kvactors._base.chat_messages import RAW, calls_of
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History, TreeNode
from kvactors.options import Options
from kvactors.parsers.reply_entries import parsed, past_reasoning
from kvactors.templates.message_adapter import TemplateContext
from kvactors.templates.model_text import ModelText
from kvactors.templates.template import ChatMessage

MAX_CHARS_PER_TOKEN = 32
"""Text with more characters than this for each token of the context is refused without being read."""
ADVICE = "Rewind, send less, raise max_context or kv_budget, or set on_overflow='drop_oldest'."


class Prompter:
    """It serves one verb. The histories that it returns have a log that is within `limit`."""

    def __init__(
        self,
        text: ModelText,
        history: History,
        own: Options,
        limit: int,
        options: Options | None = None,
        given: Collection[str] = (),
    ) -> None:
        """`own` are the conversation's options, and `options` those of the call, which named the `given`."""
        self._text, self._history, self._limit = text, history, limit
        self._own, self._given = own, given
        self.options = options or own
        """Once a method has returned: with the tools in force, and with the prefill that entered the log."""

    def take_back(self, node: TreeNode) -> None:
        """What is added next is another version of `node`. That of a reply has the same tools."""
        self._history = self._history.before(node)
        if node.entry.tools is not None and "tools" not in self._given:
            self.options = replace(self.options, tools=node.entry.tools or None)
            self._given = {*self._given, "tools"}

    def appended(self, messages: Sequence[ChatMessage]) -> History:
        self._frame(messages, new_reply=False)
        return self._fit(self._add(messages, reply=False), 0)

    def asked(self, messages: Sequence[ChatMessage], *, answer: bool = False) -> History:
        """With `messages` added and a reply opened: with `answer`, past any reasoning."""
        return self._fit(self._opened(messages, answer), 1)

    def carried_on(self, *, answer: bool = False) -> History:
        """Ready for the next token of the message that was cut off, or else of a new reply."""
        log = self.ready(answer=answer)
        return self._fit(past_reasoning(self._text.reply_format, log) if answer else log, 1)

    def ready(self, *, answer: bool = False) -> Transcript:
        """The log of `carried_on`, whatever its length."""
        log, tokenizer = self._history.log, self._text.tokenizer
        if not log.tokens and not log.entries:
            raise InvalidRequest("The conversation is empty, so there is nothing to continue. Give a prompt.")
        if not log.can_continue and (tokenizer.chats or not log.ends_in_reply):
            return self._opened([], answer)
        last = log.entries[-1]
        if last.template_args is not None and "template_args" not in self._given:
            self.options = replace(self.options, template_args=last.template_args)
        self._frame([], new_reply=False)
        if last.role == "assistant":
            # A rewind may have taken the message that the template had moved the tools or system prompt to.
            log = self._composer.restate(log, self._context)
        # A conversation's own prefill is already in the reply.
        prefill = self.options.prefill or None if "prefill" in self._given else None
        self.options = replace(self.options, prefill=prefill)
        check_size(len(prefill or ""), len(log.tokens), self._limit)
        return log.extended(tokenizer.spell(prefill.encode()), tokenizer) if prefill else log

    def with_tokens(self, tokens: Sequence[int], *, reply: bool) -> History:
        """With ids from the caller. If they ask for a `reply`, they begin a turn."""
        log = self._history.log
        if len(tokens) > self._limit:
            raise ContextOverflow(len(log.tokens), len(tokens) + reply, self._limit, ADVICE)
        if reply and "prefill" in self._given and self.options.prefill:
            raise InvalidRequest("Give prefill or tokens, not both.")
        self._frame([], new_reply=False)
        self.options = replace(self.options, prefill=None)
        grown = log.with_raw(tokens, self._text.tokenizer, new_turn=reply) if tokens else log
        return self._fit(parsed(self._text.reply_format, grown, log, self.options), reply)

    def _opened(self, messages: Sequence[ChatMessage], answer: bool) -> Transcript:
        self._frame(messages, new_reply=True)
        prefill = None if answer else self.options.prefill or None
        self.options = replace(self.options, prefill=prefill)
        check_size(len(prefill or ""), len(self._history.log.tokens), self._limit)
        log = self._add(messages, reply=True, answer="" if answer else prefill)
        if not log.tokens or not log.entries[:-1]:
            raise InvalidRequest("There would be nothing before the reply for the model to go on from.")
        if self.options.tool_choice != "none":
            _refuse_unlisted(self._context.tools or [], log)
        return log

    def _noted(self, log: Transcript) -> Transcript:
        """With a note on its last message, a reply, of what framed it in place of the conversation's own."""
        reply, tools, args = log.entries[-1], self.options.tools, self.options.template_args
        if tools != self._own.tools:
            reply = replace(reply, tools=tools or [])
        if args != self._own.template_args:
            reply = replace(reply, template_args=args or {})
        return Transcript(log.tokens, (*log.entries[:-1], reply))

    def _frame(self, messages: Sequence[ChatMessage], *, new_reply: bool) -> None:
        """Settles the tools, the template and the date."""
        log, options = self._history.log, self.options
        tools = options.tools if "tools" in self._given else self._inherited_tools(messages, new_reply)
        self.options = replace(options, tools=tools)
        args = options.template_args
        # Once there are calls, the tools explain them, and taking them out would cost all the KV.
        if options.tool_choice == "none" and not _has_calls(log, messages):
            tools, args = None, args and {name: value for name, value in args.items() if name != "tools"}
        self._composer = self._text.composer(bool(tools or (args and args.get("tools"))))
        dated = "strftime_now" in self._composer.adapter.template.variables
        self._context = TemplateContext(args, tools, _started(self._history) if dated else None)

    def _inherited_tools(
        self, messages: Sequence[ChatMessage], new_reply: bool
    ) -> list[dict[str, Any]] | None:
        """Those of the last reply hold until the next one, and beyond if the model has called any.

        Where the conversation has tools of its own, they are back with the user's next message.
        """
        log, own = self._history.log, self._own.tools
        new_turn = any(message["role"] == "user" for message in messages)
        for entry in reversed(log.entries):
            new_turn |= entry.role == "user"
            if entry.role == "assistant":
                if entry.tools is None or (own and new_turn) or (new_reply and not _has_calls(log, messages)):
                    break
                return entry.tools or None
        return own

    def _add(self, messages: Sequence[ChatMessage], *, reply: bool, answer: str | None = None) -> Transcript:
        log = self._history.log
        if answer or any(message["content"] for message in messages):
            self._text.require_tokenizer("Text")
        sizes = [len(message["content"]) + size({**message, "content": ""}) for message in messages]
        # Under drop_oldest a long history is fine, as long as each message fits.
        needed = sum(sizes) if self.options.on_overflow == "error" else max(sizes, default=0)
        check_size(needed, len(log.tokens), self._limit)
        log = self._composer.add(log, messages, self._context, reply=reply, answer=answer)
        return self._noted(log) if reply or (messages and messages[-1]["role"] == "assistant") else log

    def _fit(self, log: Transcript, room: int) -> History:
        """The history with `log`, which grew from its own. `room` is 1 if a reply follows."""
        before, limit = self._history, self._limit
        fitted, target = log, limit - room * min(self.options.max_tokens, limit // 2)
        if self.options.on_overflow == "drop_oldest" and len(log.tokens) > target:
            starts = [log.entries[index].start for index in log.turns()]
            # Dropping costs the whole context's KV, so it frees half of what it can, for many turns to come.
            target = min(target, (target + starts[0]) // 2) if starts else target
            for turns, start in enumerate(starts[1:], 1):
                if len(fitted.tokens) <= target:
                    break
                if len(log.tokens) - (start - starts[0]) <= target or turns == len(starts) - 1:
                    fitted = self._composer.drop_oldest(log, turns, self._context)
        if len(fitted.tokens) + room > limit:
            used = len(before.log.tokens)
            raise ContextOverflow(used, len(log.tokens) + room - used, limit, ADVICE)
        return before.advanced(log).narrowed(fitted)


def size(value: object) -> int:
    """About how many characters plain data has, keys and all."""
    return len(msgspec.msgpack.encode(value))


def check_size(characters: int, used: int, limit: int) -> None:
    if characters > limit * MAX_CHARS_PER_TOKEN:
        advice = f"The input has about {characters} characters and was refused unread, so it may need more."
        raise ContextOverflow(used, characters // MAX_CHARS_PER_TOKEN, limit, advice)


def _refuse_unlisted(tools: list[dict[str, Any]], log: Transcript) -> None:
    for name in (tool["function"]["name"] for tool in tools):
        if not any(name in entry.head or name in entry.after for entry in log.entries):
            cause = (
                "the conversation has bare token ids, and what comes before those is never written again"
                if any(entry.role == RAW for entry in log.entries)
                else "its chat template does not list it for these messages"
            )
            raise InvalidRequest(f"The model would not see the tool {name!r}: {cause}.")


def _has_calls(log: Transcript, messages: Sequence[ChatMessage]) -> bool:
    """A result counts too, as the call may have been cut off or have left the context."""
    return any(message["role"] == "tool" or calls_of(message) for message in messages) or any(
        entry.role == "tool" or calls_of(entry.fields) for entry in reversed(log.entries)
    )


def _started(history: History) -> str:
    """When its first message was added. Every message has that time, also in other and undone versions."""
    for each in (history, *history.undone):
        said = (entry for entry in reversed(each.log.entries) if entry.role != RAW)
        for entry in filter(None, [next(said, None), *(tip.entry for tip in each.tips)]):
            if entry.started:
                return entry.started
    return datetime.now().isoformat(timespec="seconds")
