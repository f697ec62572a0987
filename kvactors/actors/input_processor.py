"""Turns a message into checked options and a log that fits the context.

Each `for_` method takes a conversation's history, its options, the context limit and a message. It changes
nothing, so any thread can run it.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors._base.fair_pool import FairPool
from kvactors._base.threads import ThreadPool
from kvactors._base.validation import checked
from kvactors.engine.sequence import SequenceFactory
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.messages import (
    Append,
    Compact,
    Edit,
    Feed,
    Generate,
    Regenerate,
    RunProbe,
    Sample,
    ScoreTokens,
    SetOptions,
)
from kvactors.models import Model
from kvactors.options import OptionPatch, Options
from kvactors.parsers.reply_entries import message_parts
from kvactors.replies import Delta, Part
from kvactors.store.record import Origin, Record
from kvactors.templates.model_text import ModelText
from kvactors.templates.prompt_builder import PromptBuilder, check_size, size
from kvactors.templates.template import ChatMessage

T = TypeVar("T")
MAX_CHOICES, MAX_CHOICE_CHARS, MAX_STOP_TOKENS = 1024, 2**20, 2**16
MAX_SUMMARY_TOKENS = 256
SUMMARY_REQUEST = "Summarize our conversation so far in a few sentences. Keep names, facts and decisions."
SUMMARY_HEADING = "Summary of the conversation so far:\n"
_QUICK_BYTES, _QUICK_MESSAGES, _QUICK_TOKENS = 2500, 50, 4096


class InputProcessor:
    def __init__(self, model: Model, text: ModelText, sequences: SequenceFactory) -> None:
        self.model, self.tokenizer, self._text, self._sequences = model, text.tokenizer, text, sequences
        self.reply_format = text.reply_format
        self.defaults = Options.from_generation_config(model.generation, model.vocab_size)
        # Two pools, so that slow grammars hold up no prompt.
        self._text_pool, self._grammar_pool = ThreadPool("text", 2), FairPool("grammar-check", 2)

    def close(self) -> None:
        self._text_pool.close()
        self._grammar_pool.close()

    async def run(self, work: Callable[[], T], history: History, given: object) -> T:
        """Does `work` off the event loop, unless `history` and what is `given` are too small to matter."""
        log = history.log
        quick = len(log.entries) + history.dropped < _QUICK_MESSAGES and len(log.tokens) < _QUICK_TOKENS
        return work() if quick and size(given) < _QUICK_BYTES else await self._text_pool.run(work)

    async def check_grammar(self, options: Options) -> None:
        if options.constrained:
            await self._grammar_pool.run(partial(self._sequences.check, options), options.cache_salt)

    def for_spawn(self, messages: Sequence[ChatMessage], options: Options, limit: int) -> History:
        return PromptBuilder(self._text, History(), options, limit).appended(messages)

    def for_generate(
        self, history: History, options: Options, limit: int, message: Generate
    ) -> tuple[History, Options]:
        builder = self._builder(history, options, limit, message)
        if not message.tokens:
            return _replying_to(builder, message.prompt), builder.options
        if message.prompt is not None:
            raise InvalidRequest("Give a prompt or tokens, not both.")
        self.check_tokens(message.tokens)
        return builder.with_tokens(message.tokens, reply=True), builder.options

    def for_regenerate(
        self, history: History, options: Options, limit: int, message: Regenerate | Sample
    ) -> tuple[History, Options]:
        last = history.head
        if last is not None and last.entry.role == RAW and last.entry.body == last.entry.stop:
            last = last.parent  # A rewind left half a header.
        if last is None or last.entry.role != "assistant":
            raise InvalidRequest(
                "The conversation does not end in a reply, so there is none to regenerate. Use generate."
            )
        builder = self._builder(history, options, limit, message)
        builder.take_back(last)
        return builder.asked([]), builder.options

    def for_sample(
        self, history: History, options: Options, limit: int, message: Sample
    ) -> tuple[History, Options]:
        if message.prompt is None and history.log.ends_in_reply:
            return self.for_regenerate(history, options, limit, message)
        return self.for_generate(history, options, limit, Generate(message.prompt, **message.changes()))

    def for_edit(
        self, history: History, options: Options, limit: int, message: Edit
    ) -> tuple[History, Options | None]:
        """Returns the edited history and the reply's options, or None for those if no reply follows."""
        node = history.message(message.index)
        builder = self._builder(history, options, limit, message)
        builder.take_back(node)
        edited = [node.entry.message() | {"content": message.content}]
        if message.tool_calls is not None:
            if node.entry.role != "assistant":
                raise InvalidRequest(f"Message {message.index} is no reply, so it cannot have tool calls.")
            edited[0].pop("tool_calls", None)
            edited[0] |= {"tool_calls": message.tool_calls} if message.tool_calls else {}
        if node.entry.role == "user":
            return builder.asked(edited), builder.options
        return builder.appended(edited), None

    def for_append(self, history: History, options: Options, limit: int, message: Append) -> History:
        added = message.fields | {"role": message.role, "content": message.content}
        return PromptBuilder(self._text, history, options, limit).appended([added])

    def for_feed(self, history: History, options: Options, limit: int, message: Feed) -> tuple[History, int]:
        """Returns the new history, and the first position whose logits are wanted."""
        self.check_tokens(message.tokens)
        fed = PromptBuilder(self._text, history, options, limit).with_tokens(message.tokens, reply=False)
        count = {"last": 1, "all": len(message.tokens), None: 0}[message.logits]
        if count > len(fed.log.tokens):
            raise InvalidRequest("The conversation is empty, so there are no logits to return.")
        return fed, len(fed.log.tokens) - count

    def for_probe(
        self, history: History, options: Options, limit: int, message: RunProbe
    ) -> tuple[History, list[list[int]]]:
        """Returns the history with the question asked, and each choice's ids."""
        choices = message.choices
        if not 0 < len(choices) <= MAX_CHOICES or not all(choices) or len(set(choices)) < len(choices):
            raise InvalidRequest(f"Give 1 to {MAX_CHOICES} different choices, none of them empty.")
        if (total := sum(map(len, choices))) > MAX_CHOICE_CHARS:
            raise InvalidRequest(
                f"The choices have {total} characters in all; the limit is {MAX_CHOICE_CHARS}."
            )
        builder = self._builder(history, options, limit, Generate(prefill=message.prefill))
        prompt = _replying_to(builder, message.prompt, answer=not message.prefill)
        ending = self._text.end_of_turn if message.end else []
        return prompt, [self._spelled(prompt.log, choice, ending, limit) for choice in choices]

    def for_score(
        self, history: History, options: Options, limit: int, message: ScoreTokens
    ) -> tuple[Transcript, list[int]]:
        prompt = PromptBuilder(self._text, history, options, limit).ready()
        if isinstance(message.text, str):
            return prompt, self._spelled(prompt, message.text, [], limit, markers=True)
        self.check_tokens(message.text)
        return prompt, self._spelled(prompt, "", message.text, limit)

    def for_summary(
        self, history: History, options: Options, limit: int, message: Compact
    ) -> tuple[History, Options]:
        """Asks for a summary right after the turns that are to leave, whose KV is therefore reused."""
        log, starts = history.log, history.log.turns()
        older = log.before(starts[-message.keep_turns]) if message.keep_turns else log
        leaving = len(older.tokens) - log.entries[starts[0]].start
        most = min(MAX_SUMMARY_TOKENS, limit // 4, max(32, leaving // 2))
        # The summary is plain, greedy text. Only what frames or schedules a prompt is the conversation's.
        kept = ("template_args", "tools", "cache_salt", "encoder_tokens", "priority", "workload_type")
        plain = Options(**{name: getattr(options, name) for name in kept}, on_overflow="drop_oldest")
        # It makes do with a quarter of its room, as making more would cost turns that it should tell of.
        asking = replace(plain, tool_choice="none", max_tokens=max(1, most // 4))
        builder = PromptBuilder(self._text, history.forked(older), asking, limit)
        prompt = _replying_to(builder, SUMMARY_REQUEST, answer=True)
        return prompt, replace(builder.options, max_tokens=most)

    def for_compact(self, history: History, options: Options, limit: int, message: Compact) -> History:
        text = f"{SUMMARY_HEADING}{message.summary}"
        builder = PromptBuilder(self._text, history.bookmarked(), options, limit)
        return builder.compacted(text, message.keep_turns)

    def fitted(self, history: History, options: Options, limit: int) -> History:
        """Returns `history` with as many old messages dropped as its log needs to fit."""
        return PromptBuilder(
            self._text, history, replace(options, on_overflow="drop_oldest"), limit
        ).appended([])

    def for_set_options(self, history: History, options: Options, limit: int, message: SetOptions) -> Options:
        return self.merge(options, message.changes())

    def merge(self, options: Options, changes: ChatMessage) -> Options:
        options = options.merge(changes)
        self.check_options(options)
        if changes.get("stop_tokens") and (count := sum(map(len, options.stop_tokens))) > MAX_STOP_TOKENS:
            raise InvalidRequest(f"stop_tokens has {count} ids in all; the limit is {MAX_STOP_TOKENS}.")
        for name in ("template_args", "tools"):
            if changes.get(name):
                check_size(size(getattr(options, name)), 0, self.model.max_context)
        for name in ("tools", "documents"):
            if changes.get("template_args") and (options.template_args or {}).get(name):
                self._text.require_variable(name)
        return options

    def check_options(self, options: Options) -> None:
        """Raises if `options` do not suit this model."""
        self.check_tokens(list(options.logit_bias or ()), "logit_bias")
        self.check_tokens([token for stop in options.stop_tokens for token in stop], "stop_tokens")
        if options.stop or options.constrained:
            self._text.require_tokenizer("A stop string" if options.stop else "A json_schema or regex")
        self._check_encoder_input(options.encoder_tokens)

    def encode(self, text: str) -> list[int]:
        self._text.require_tokenizer("Encoding text")
        return self.tokenizer.encode(checked(text, str, "text"))

    def decode(self, tokens: Any) -> str:
        self._text.require_tokenizer("Decoding tokens")
        ids = checked(tokens, list[int], "tokens")
        self.check_tokens(ids)
        return self.tokenizer.decode(ids)

    def check_tokens(self, tokens: Sequence[int], what: str = "tokens") -> None:
        size = self.model.vocab_size
        if tokens and (min(tokens) < 0 or max(tokens) >= size):
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise InvalidRequest(f"The id {wrong} in {what} is outside the vocabulary, 0 to {size - 1}.")

    def opens_reply(self, prompt: Transcript) -> bool:
        """Whether the next token is a reply's first, where SentencePiece drops a space."""
        last = prompt.entries[-1]
        return self.tokenizer.chats and last.role == "assistant" and last.body == len(prompt.tokens)

    def answered(self, prompt: Transcript, deltas: Sequence[Delta]) -> Transcript:
        """Returns `prompt` with a reply, or the start of one."""
        tokens = [token for delta in deltas for token in delta.tokens]
        return prompt.extended(
            tokens,
            self.tokenizer,
            ended=bool(tokens) and tokens[-1] in self._text.eos_tokens,
            logprobs=[logprob for delta in deltas for logprob in delta.logprobs or ()],
        )

    def parts(self, log: Transcript, index: int) -> list[Part]:
        """Returns the parts of entry `index`. It only reads `log`, so any thread can call it."""
        return message_parts(self.reply_format, log, index)

    @property
    def origin(self) -> Origin:
        return Origin(self.model.name, self.model.fingerprint, self.tokenizer.fingerprint)

    def check_record(self, record: Record) -> None:
        """Raises if a conversation that was read back does not suit this model."""
        self.check_tokens(record.history.log.tokens)
        for node in (*record.history.nodes(), *record.history.tips):
            self.check_tokens(node.splice.tokens)
            self.check_tokens(node.splice.base.tokens if node.splice.base else ())
        self.check_options(record.options)

    def _check_encoder_input(self, tokens: list[int] | None) -> None:
        name, limit = self.model.name, self.model.max_context
        if self.model.encoder is None:
            if tokens is not None:
                raise InvalidRequest(f"{name} has no encoder, so it takes no input for one.")
        elif not tokens:
            raise InvalidRequest(f"{name} has an encoder, whose input, encoder_tokens, cannot be empty.")
        elif len(tokens) > limit:
            raise ContextOverflow(0, len(tokens), limit, "Give the encoder less.")
        else:
            self.check_tokens(tokens, "the encoder's input")

    def _builder(self, history: History, options: Options, limit: int, message: OptionPatch) -> PromptBuilder:
        changes = message.changes()
        return PromptBuilder(
            self._text, history, options, limit, self.merge(options, changes), changes.keys()
        )

    def _spelled(
        self, prompt: Transcript, text: str, ending: list[int], limit: int, *, markers: bool = False
    ) -> list[int]:
        """Returns the ids of `text` and `ending`. With `markers`, one that a reply may hold is one token."""
        if text:
            self._text.require_tokenizer("Text")
        check_size(len(text), used := len(prompt.tokens), limit)
        tokenizer, tokens = self.tokenizer, list[int]()
        for part in re.split(f"({tokenizer.marker_pattern.pattern})", text) if markers else [text]:
            token = tokenizer.markers.get(part) if markers else None
            if token is not None and not self.reply_format.ends_turn(token):
                tokens.append(token)
            else:
                tokens += tokenizer.spell(part.encode(), opening=not tokens and self.opens_reply(prompt))
        tokens += ending
        if used + len(tokens) > limit:
            raise ContextOverflow(used, len(tokens), limit)
        return tokens


def _replying_to(builder: PromptBuilder, prompt: str | None, *, answer: bool = False) -> History:
    if prompt is None:
        return builder.carried_on(answer=answer)
    return builder.asked([{"role": "user", "content": prompt}], answer=answer)
