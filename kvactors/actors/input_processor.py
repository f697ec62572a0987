"""The model's text side as actors need it: checking input, and composing logs that fit the context."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kvactors._threads import off_loop
from kvactors._validation import checked
from kvactors.errors import ContextOverflow, InvalidRequest
from kvactors.models import Model
from kvactors.options import Options
from kvactors.replies import Delta
from kvactors.sampling.grammar import Grammars
from kvactors.store.snapshot import Header
from kvactors.text.composer import Composer
from kvactors.text.template import ChatMessage, Template
from kvactors.text.tokenizer import Tokenizer
from kvactors.text.transcript import Transcript

MAX_CHARS_PER_TOKEN = 32
"""Text with more characters than this for each token of the context is refused without being read."""
_QUICK_CHARS, _QUICK_MESSAGES = 2000, 50
_ADVICE = "Rewind, send less, raise max_context or kv_budget, or set on_overflow='drop_oldest'."


class InputProcessor:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.tokenizer = Tokenizer.load(model.tokenizer)
        self.composer = Composer(Template(self.tokenizer))
        marker = self.tokenizer.encode(self.composer.end_of_turn.strip())
        self.end_of_turn = [token for token in marker[-1:] if token in self.tokenizer.control_ids]
        named = self.tokenizer.controls.get(self.tokenizer.named().get("eos_token", ""))
        self.eos_tokens = frozenset(
            [*model.eos_tokens, *self.end_of_turn, *([] if named is None else [named])]
        )
        self.grammars = Grammars(self.tokenizer, model.vocab_size, self.eos_tokens)
        self.defaults = Options.from_generation_config(model.generation)

    def encode(self, text: str) -> list[int]:
        self.require_tokenizer("Encoding text")
        return self.tokenizer.encode(checked(text, str, "text"))

    def decode(self, tokens: Any) -> str:
        self.require_tokenizer("Decoding tokens")
        ids = checked(tokens, list[int], "tokens")
        self.check_tokens(ids)
        return self.tokenizer.decode(ids)

    def require_tokenizer(self, what: str) -> None:
        if self.model.tokenizer is None:
            raise InvalidRequest(
                f"{what} needs a tokenizer, and {self.model.name} was loaded without one. "
                "Pass tokenizer=, or work in token ids."
            )

    def check_tokens(self, tokens: Sequence[int], what: str = "tokens") -> None:
        size = self.model.vocab_size
        if tokens and (min(tokens) < 0 or max(tokens) >= size):
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise InvalidRequest(f"The id {wrong} in {what} is outside the vocabulary, 0 to {size - 1}.")

    def merge(self, options: Options, changes: ChatMessage) -> Options:
        options = options.merge(changes)
        self.check_tokens(list(options.logit_bias or ()), "logit_bias")
        self.check_tokens([token for stop in options.stop_tokens for token in stop], "stop_tokens")
        if options.stop or options.constrained:
            self.require_tokenizer("A stop string" if options.stop else "A json_schema or regex")
        self._check_source(options.encoder_tokens)
        return options

    def _check_source(self, tokens: list[int] | None) -> None:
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

    async def check_grammar(self, options: Options) -> None:
        if options.constrained:
            await off_loop(partial(self.grammars.compile, options))

    def check_size(self, characters: int, used: int, limit: int) -> None:
        if characters:
            self.require_tokenizer("Text")
        if characters > limit * MAX_CHARS_PER_TOKEN:
            advice = (
                f"The text has {characters} characters and was refused unread; the count asked is a floor."
            )
            raise ContextOverflow(used, characters // MAX_CHARS_PER_TOKEN, limit, advice)

    async def add(
        self, log: Transcript, messages: Sequence[ChatMessage], options: Options, limit: int, *, reply: bool
    ) -> Transcript:
        sizes = [len(message["content"]) for message in messages]
        # Under drop_oldest a long history is fine, as long as each message fits.
        self.check_size(
            sum(sizes) if options.on_overflow == "error" else max(sizes, default=0), len(log.tokens), limit
        )
        add = partial(self.composer.add, log, messages, reply=reply, args=options.template_args)
        quick = sum(sizes) < _QUICK_CHARS and len(log.entries) + len(messages) < _QUICK_MESSAGES
        return add() if quick else await off_loop(add)

    def answered(self, prompt: Transcript, deltas: Sequence[Delta]) -> Transcript:
        """`prompt` with a reply, or the start of one."""
        tokens = [token for delta in deltas for token in delta.tokens]
        return prompt.extended(
            tokens,
            self.tokenizer,
            ended=bool(tokens) and tokens[-1] in self.eos_tokens,
            logprobs=[logprob for delta in deltas for logprob in delta.logprobs or ()],
        )

    def header(self, name: str, log: Transcript, options: Options) -> Header:
        return Header(
            name=name,
            model=self.model.name,
            model_fingerprint=self.model.fingerprint,
            tokenizer_fingerprint=self.tokenizer.fingerprint,
            options=options,
            transcript=log,
        )

    def fit(
        self, before: Transcript, log: Transcript, options: Options, limit: int, *, reply: bool
    ) -> Transcript:
        """`log`, which grew from `before`, within `limit` and with room to `reply` if that is to come."""
        fitted = log
        if options.on_overflow == "drop_oldest":
            target = limit - (min(options.max_tokens, limit // 2) if reply else 0)
            starts = [log.entries[index].start for index in log.turns()]
            for turns, start in enumerate(starts[1:], 1):
                if len(fitted.tokens) <= target:
                    break
                if len(log.tokens) - (start - starts[0]) <= target or turns == len(starts) - 1:
                    fitted = self.composer.drop_oldest(log, turns, options.template_args)
        if len(fitted.tokens) + reply > limit:
            used = len(before.tokens)
            raise ContextOverflow(used, len(log.tokens) + reply - used, limit, _ADVICE)
        return fitted
