"""Constrained replies, through llguidance."""

import json
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Tokens
from kvactors.options import STRUCT_KEY, Options
from kvactors.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARS = 100_000
# Left to choose their own whitespace, small models write it until their tokens run out.
_COMPACT_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """Follows one reply. It sees accepted tokens only, so a rejected draft needs no undoing."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, resumed: bool) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size
        self.resumed = resumed
        """Whether it continues what an earlier call wrote."""

    def banned(self) -> NDArray[np.bool_]:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InvalidRequest(f"The schema or regex cannot be followed: {self._matcher.get_error()[:500]}")
        return np.unpackbits(~words, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """Compiles schemas and patterns for one vocabulary. This can take a while, so call it off the loop."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, sorted(eos_tokens)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, options: Options, written: Tokens = ()) -> Constraint:
        """It picks up after `written`, the open reply so far, if that fits it; else it starts afresh."""
        from llguidance import LLMatcher

        if options.json_schema is not None:
            what, source = (
                "json_schema",
                json.dumps({k: v for k, v in options.json_schema.items() if k != STRUCT_KEY}),
            )
        else:
            what, source = "regex", options.regex or ""
        if len(source) > MAX_GRAMMAR_CHARS:
            raise InvalidRequest(
                f"The {what} has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARS}."
            )
        try:
            if what == "regex":
                grammar = LLMatcher.grammar_from_regex(source)
            else:
                grammar = LLMatcher.grammar_from_json_schema(source, defaults=_COMPACT_JSON)
        except ValueError as error:
            raise InvalidRequest(f"Unsupported {what}: {error}") from None
        matcher = LLMatcher(self._llguidance_tokenizer(), grammar, log_level=0)
        if matcher.is_error():
            raise InvalidRequest(f"Unsupported {what}: {matcher.get_error()[:500]}")
        resumed = bool(written) and matcher.validate_tokens(list(written)) == len(written)
        if resumed:
            matcher.consume_tokens(list(written))
        return Constraint(matcher, self._vocab_size, resumed)

    def _llguidance_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._vocabulary is None:
                try:
                    source = self._tokenizer.backend.to_str()
                    self._vocabulary = LLTokenizer(
                        source, n_vocab=self._vocab_size, eos_token=self._eos or None
                    )
                except ValueError as error:
                    raise InvalidRequest(f"This model's tokenizer cannot be constrained: {error}") from None
            return self._vocabulary
