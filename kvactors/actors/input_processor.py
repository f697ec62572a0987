"""Checks options and ids against the model, and composes prompts without holding up the event loop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from kvactors._base.fair_pool import FairPool
from kvactors._base.threads import ThreadPool
from kvactors._base.validation import checked
from kvactors.engine.sequence import SequenceFactory
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.models import Model
from kvactors.options import Options
from kvactors.parsers.reply_entries import message_parts
from kvactors.replies import Delta, Part
from kvactors.store.record import Origin, Record
from kvactors.templates.model_text import ModelText
from kvactors.templates.prompt_builder import PromptBuilder, check_size, size
from kvactors.workers.router import Router

T = TypeVar("T")
MAX_STOP_TOKENS = 2**16
_QUICK_BYTES, _QUICK_MESSAGES, _QUICK_TOKENS = 2500, 50, 4096


class InputProcessor:
    def __init__(self, model: Model, text: ModelText, sequences: SequenceFactory, router: Router) -> None:
        self.model, self.text, self._sequences, self._router = model, text, sequences, router
        self.tokenizer, self.reply_format = text.tokenizer, text.reply_format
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

    async def compose(
        self,
        step: Callable[[PromptBuilder], T],
        history: History,
        options: Options,
        given: object = None,
        changes: Mapping[str, Any] = {},
        limit: int | None = None,
    ) -> T:
        """Runs `step` with a builder for `history`. `changes` are the options of this call alone."""

        def work() -> T:
            merged, room = self.merge(options, changes), limit or self._router.context
            return step(PromptBuilder(self.text, history, options, room, merged, changes.keys()))

        return await self.run(work, history, (given, options))

    async def check_grammar(self, options: Options) -> None:
        if options.constrained:
            await self._grammar_pool.run(partial(self._sequences.check, options), options.cache_salt)

    def merge(self, options: Options, changes: Mapping[str, Any]) -> Options:
        options = options.merge(changes)
        self.check_options(options)
        if changes.get("stop_tokens") and (count := sum(map(len, options.stop_tokens))) > MAX_STOP_TOKENS:
            raise InvalidRequest(f"stop_tokens has {count} ids in all; the limit is {MAX_STOP_TOKENS}.")
        for name in ("template_args", "tools"):
            if changes.get(name):
                check_size(size(getattr(options, name)), 0, self.model.max_context)
        for name in ("tools", "documents"):
            if changes.get("template_args") and (options.template_args or {}).get(name):
                self.text.require_variable(name)
        return options

    def check_options(self, options: Options) -> None:
        """Raises if `options` do not suit this model."""
        self.check_tokens(list(options.logit_bias or ()), "logit_bias")
        self.check_tokens([token for stop in options.stop_tokens for token in stop], "stop_tokens")
        if options.stop or options.constrained:
            self.text.require_tokenizer("A stop string" if options.stop else "A json_schema or regex")
        self._check_encoder_input(options.encoder_tokens)

    def encode(self, text: str) -> list[int]:
        self.text.require_tokenizer("Encoding text")
        return self.tokenizer.encode(checked(text, str, "text"))

    def decode(self, tokens: Any) -> str:
        self.text.require_tokenizer("Decoding tokens")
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
            ended=bool(tokens) and tokens[-1] in self.text.eos_tokens,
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
            self.check_tokens(list(node.splice.every_token()))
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


def replying_to(builder: PromptBuilder, prompt: str | None, *, answer: bool = False) -> History:
    """Opens a reply to `prompt`, or with none carries on. With `answer`, it begins past any reasoning."""
    if prompt is None:
        return builder.carried_on(answer=answer)
    return builder.asked([{"role": "user", "content": prompt}], answer=answer)
