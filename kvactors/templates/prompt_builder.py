"""What one verb does to a log: which tools it offers, what it adds, and what leaves to make room."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from kvactors._base.chat_messages import RAW, calls_of
from kvactors._base.notices import log_once
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History, TreeNode
from kvactors.options import Options
from kvactors.parsers.reply_entries import parsed, past_reasoning
from kvactors.templates.log_writer import new_entry
from kvactors.templates.message_adapter import TemplateContext
from kvactors.templates.model_text import ModelText
from kvactors.templates.template import ChatMessage

MAX_CHARS_PER_TOKEN = 32
"""Text with more characters than this for each token of the context is refused without being read."""
_ADVICE = {
    "error": "Rewind, send less, raise max_context or kv_budget, or set on_overflow='drop_oldest'.",
    "drop_oldest": "No more can be dropped, so send less, or raise max_context or kv_budget.",
}


class PromptBuilder:
    """Serves one verb. Each history that it returns has a log of at most `limit` tokens."""

    def __init__(
        self,
        text: ModelText,
        history: History,
        own: Options,
        limit: int,
        options: Options | None = None,
        given: Collection[str] = (),
    ) -> None:
        """`own` are the conversation's options. `options` are the call's, of which it named the `given`."""
        self._text, self._history, self._limit = text, history, limit
        self._own, self._given = own, given
        self.options = options or own
        """After any method, these hold the tools in force and the prefill that entered the log."""

    def take_back(self, node: TreeNode) -> None:
        """Makes what is added next another version of `node`. A reply's new version has the same tools."""
        self._history = self._history.before(node)
        if node.entry.tools is not None and "tools" not in self._given:
            self.options = replace(self.options, tools=node.entry.tools or None)
            self._given = {*self._given, "tools"}

    def appended(self, messages: Sequence[ChatMessage]) -> History:
        """Adds `messages`, and opens no reply."""
        self._settle_context(messages, new_reply=False)
        return self._fit(self._add(messages, reply=False), 0)

    def asked(self, messages: Sequence[ChatMessage], *, answer: bool = False) -> History:
        """Adds `messages` and opens a reply. With `answer`, the reply begins past any reasoning."""
        return self._fit(self._opened(messages, answer), 1)

    def carried_on(self, *, answer: bool = False) -> History:
        """Prepares for the next token of the message that was cut off, or else of a new reply."""
        log = self.ready(answer=answer)
        return self._fit(past_reasoning(self._text.reply_format, log) if answer else log, 1)

    def ready(self, *, answer: bool = False) -> Transcript:
        """Returns the log of `carried_on`, whatever its length."""
        log, tokenizer = self._history.log, self._text.tokenizer
        if not log.tokens and not log.entries:
            raise InvalidRequest("The conversation is empty, so there is nothing to continue. Give a prompt.")
        if not log.can_continue and (tokenizer.chats or not log.ends_in_reply):
            return self._opened([], answer)
        last = log.entries[-1]
        if last.template_args is not None and "template_args" not in self._given:
            self.options = replace(self.options, template_args=last.template_args)
        self._settle_context([], new_reply=False)
        if last.role == "assistant":
            # A rewind may have taken the message that the template had moved the tools or system prompt to.
            log = self._writer.restate(log, self._context)
        # A conversation's own prefill is already in the reply.
        prefill = self._settle_prefill(wanted="prefill" in self._given)
        return log.extended(tokenizer.spell(prefill.encode()), tokenizer) if prefill else log

    def with_tokens(self, tokens: Sequence[int], *, reply: bool) -> History:
        """Adds ids from the caller. If they ask for a `reply`, they begin a turn."""
        log = self._history.log
        if len(tokens) > self._limit:
            raise self._overflow(len(tokens) + reply)
        if reply and "prefill" in self._given and self.options.prefill:
            raise InvalidRequest("Give prefill or tokens, not both.")
        self._settle_context([], new_reply=False)
        self._settle_prefill(wanted=False)
        grown = log.with_raw(tokens, self._text.tokenizer, new_turn=reply) if tokens else log
        return self._fit(parsed(self._text.reply_format, grown, log, self.options), reply)

    def compacted(self, summary: str, keep_turns: int) -> History:
        """Puts `summary` in the place of all but the last `keep_turns` turns, and of any earlier summary."""
        log = self._history.log
        self._settle_context([], new_reply=False)
        check_size(len(summary), 0, self._limit)
        first = log.turns()[-keep_turns] if keep_turns else len(log.entries)
        depth = len(self._history.path())
        entry = replace(new_entry({"role": "system", "content": summary}, self._context), summary=depth)
        kept = [*(each for each in log.entries[:first] if each.role == "system" and not each.summary), entry]
        compact = self._writer.with_front(log, kept, first, self._context)
        if len(compact.tokens) > self._limit:
            raise ContextOverflow(
                0, len(compact.tokens), self._limit, "Keep fewer turns, or a shorter summary."
            )
        return self._history.narrowed(compact)

    def _opened(self, messages: Sequence[ChatMessage], answer: bool) -> Transcript:
        self._settle_context(messages, new_reply=True)
        prefill = self._settle_prefill(wanted=not answer)
        log = self._add(messages, reply=True, answer="" if answer else prefill)
        if not log.tokens or not log.entries[:-1]:
            raise InvalidRequest("There would be nothing before the reply for the model to go on from.")
        if self.options.tool_choice != "none":
            self._check_listed(log)
        return log

    def _settle_prefill(self, *, wanted: bool) -> str | None:
        """Returns the prefill that is to enter the log, and leaves only that in the options."""
        prefill = self.options.prefill if wanted and self.options.prefill else None
        check_size(len(prefill or ""), len(self._history.log.tokens), self._limit)
        self.options = replace(self.options, prefill=prefill)
        return prefill

    def _noted(self, log: Transcript) -> Transcript:
        """Records on the last message, a reply, the tools and arguments that were given for it alone."""
        reply, tools, args = log.entries[-1], self.options.tools, self.options.template_args
        if tools != self._own.tools:
            reply = replace(reply, tools=tools or [])
        if args != self._own.template_args:
            reply = replace(reply, template_args=args or {})
        return Transcript(log.tokens, (*log.entries[:-1], reply))

    def _settle_context(self, messages: Sequence[ChatMessage], *, new_reply: bool) -> None:
        """Settles the tools, the template and the date."""
        log, options = self._history.log, self.options
        tools = options.tools if "tools" in self._given else self._inherited_tools(messages, new_reply)
        if tools and not self._text.reads_variable("tools"):
            self._leave_out("the tools", "its chat template has no place for tools")
            tools = None
        elif tools and self._text.reply_format.calls is None and options.tool_choice != "none":
            self._leave_out("the tools", "kvactors cannot read the form of its tool calls")
            tools = None
        self.options = replace(options, tools=tools)
        args = options.template_args
        # Once there are calls, the tools explain them, and taking them out would cost all the KV.
        if options.tool_choice == "none" and not _has_calls(log, messages):
            tools, args = None, args and {name: value for name, value in args.items() if name != "tools"}
        self._writer = self._text.writer(bool(tools or (args and args.get("tools"))))
        dated = "strftime_now" in self._writer.adapter.template.variables
        self._context = TemplateContext(args, tools, _started(self._history) if dated else None)

    def _check_listed(self, log: Transcript) -> None:
        """Reports each tool whose name is nowhere in the template's own text."""
        for name in (tool["function"]["name"] for tool in self._context.tools or ()):
            if not any(name in entry.head or name in entry.after for entry in log.entries):
                cause = (
                    "the conversation has bare token ids, and what comes before those is never written again"
                    if any(entry.role == RAW for entry in log.entries)
                    else "its chat template does not list it for these messages"
                )
                self._leave_out(f"the tool {name!r}", cause)

    def _leave_out(self, what: str, cause: str) -> None:
        """Many clients offer tools in every chat, so only a call that is required makes this an error."""
        if self.options.forces_call:
            raise InvalidRequest(f"A call is required, and the model would not see {what}: {cause}.")
        log_once(f"The model does not see {what}: {cause}.")

    def _inherited_tools(
        self, messages: Sequence[ChatMessage], new_reply: bool
    ) -> list[dict[str, Any]] | None:
        """Returns the tools to offer. Per-call tools persist once the model has used one, so that a tool
        loop keeps its KV. The conversation's own tools, if it has any, are back with the user's next message.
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
        log = self._writer.add(log, messages, self._context, reply=reply, answer=answer)
        return self._noted(log) if reply or (messages and messages[-1]["role"] == "assistant") else log

    def _fit(self, log: Transcript, room: int) -> History:
        """Returns the history with `log`, which grew from its own. `room` is 1 if a reply follows."""
        before, limit, fitted = self._history, self._limit, log
        if self.options.on_overflow == "drop_oldest":
            fitted = self._without_oldest(log, limit - room * min(self.options.max_tokens, limit // 2))
        if len(fitted.tokens) + room > limit:
            raise self._overflow(len(log.tokens) + room - len(before.log.tokens))
        return before.advanced(log).narrowed(fitted)

    def _overflow(self, asked: int) -> ContextOverflow:
        used, advice = len(self._history.log.tokens), _ADVICE[self.options.on_overflow]
        return ContextOverflow(used, asked, self._limit, advice)

    def _without_oldest(self, log: Transcript, most: int) -> Transcript:
        """Drops old turns, and then the last turn's old calls and results, to leave at most `most` tokens."""
        if len(log.tokens) <= most:
            return log
        log = self._dropping(log, log.turns(), most)
        if len(log.tokens) <= most or not (turns := log.turns()) or log.entries[turns[-1]].role == RAW:
            return log
        entries, question = log.entries, turns[-1]
        steps = [i for i in range(question, len(entries)) if entries[i].role == "assistant"]
        steps = steps[:-1] if entries[-1].open else steps  # An open reply needs the results before it.
        return self._dropping(log, steps, most)

    def _dropping(self, log: Transcript, places: list[int], most: int) -> Transcript:
        """Drops the entries from `places[0]` up to a later place, but for system messages."""
        if len(places) < 2:
            return log
        start, narrow = log.entries[places[0]].start, log
        # Dropping costs the whole context's KV, so it frees half of what it can, for many turns to come.
        target = min(most, (most + start) // 2)
        for first in places[1:]:
            if len(log.tokens) - (log.entries[first].start - start) <= target or first == places[-1]:
                kept = [e for e in log.entries[: places[0]] if e.role in ("system", "user")]
                kept += [e for e in log.entries[places[0] : first] if e.role == "system"]
                narrow = self._writer.with_front(log, kept, first, self._context)
                if len(narrow.tokens) <= target:
                    break
        return narrow


def size(value: object) -> int:
    """Returns about how many characters plain data has, keys and all."""
    return len(msgspec.msgpack.encode(value))


def check_size(characters: int, used: int, limit: int) -> None:
    if characters > limit * MAX_CHARS_PER_TOKEN:
        advice = f"The input has about {characters} characters and was refused unread, so it may need more."
        raise ContextOverflow(used, characters // MAX_CHARS_PER_TOKEN, limit, advice)


def _has_calls(log: Transcript, messages: Sequence[ChatMessage]) -> bool:
    """Whether there is a call or a result. A result counts, as its call may have left the context."""
    return any(message["role"] == "tool" or calls_of(message) for message in messages) or any(
        entry.role == "tool" or calls_of(entry.fields) for entry in reversed(log.entries)
    )


def _started(history: History) -> str:
    """Returns when the conversation began. Every entry has that time, also in other and undone versions."""
    for each in (history, *history.undone):
        said = (entry for entry in reversed(each.log.entries) if entry.role != RAW)
        for entry in filter(None, [next(said, None), *(tip.entry for tip in each.tips)]):
            if entry.started:
                return entry.started
    return datetime.now().isoformat(timespec="seconds")
