"""Constrained replies, through llguidance."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.kvcache.base import Tokens
from kvactors.options import Options
from kvactors.sampling import grammar_trial
from kvactors.schemas.values import STRUCT_KEY
from kvactors.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARS = 100_000
MAX_OPERATORS = 2000
"""Groups and quantifiers, in all of a grammar's patterns. llguidance expands a pattern as the reply
reaches it, inside a step and beyond any trial, at a cost that is quadratic in the parts that may be empty."""
MAX_CACHED = 64
# Left to choose their own whitespace, small models write it until their tokens run out.
_COMPACT_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PROBLEMS = {
    grammar_trial.TOO_SLOW: f"compiling it takes more than {grammar_trial.MAX_SECONDS:g} s.",
    grammar_trial.TOO_LARGE: f"compiling it takes more than {grammar_trial.MAX_BYTES >> 20} MiB.",
}


class _Key(NamedTuple):
    what: str
    source: str
    salt: str | None
    """Without it, a quick answer would tell one tenant that another has used this schema."""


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
    """Compiles schemas and patterns for one vocabulary, and caches them. Safe from any thread.

    Compiling happens one grammar at a time and may take a second, so call it off the loop.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, sorted(eos_tokens)
        self._vocabulary: LLTokenizer | None = None
        self._trial = _Trial()
        self._cache: OrderedDict[_Key, LLMatcher | str] = OrderedDict()
        """A matcher at its start, or why there is none. The least recently used comes first."""
        self._cache_lock, self._compile_lock = threading.Lock(), threading.Lock()

    def compile(self, options: Options, written: Tokens = ()) -> Constraint:
        """It picks up after `written`, the open reply so far, if that fits it; else it starts afresh."""
        if (schema := options.json_schema) is not None:
            what, source = "json_schema", json.dumps({k: v for k, v in schema.items() if k != STRUCT_KEY})
        else:
            what, source = "regex", options.regex or ""
        if len(source) > MAX_GRAMMAR_CHARS:
            raise InvalidRequest(
                f"The {what} has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARS}."
            )
        key = _Key(what, source, options.cache_salt)
        if (matcher := self._cached(key)) is None:
            with self._compile_lock:
                matcher = self._cached(key) or self._add(key)
        if isinstance(matcher, str):
            raise InvalidRequest(f"Unsupported {what}: {matcher}")
        resumed = bool(written) and matcher.validate_tokens(list(written)) == len(written)
        if resumed:
            matcher.consume_tokens(list(written))
        return Constraint(matcher, self._vocab_size, resumed)

    def _cached(self, key: _Key) -> "LLMatcher | str | None":
        with self._cache_lock:
            if (found := self._cache.get(key)) is None:
                return None
            self._cache.move_to_end(key)
            return found if isinstance(found, str) else found.deep_copy()

    def _add(self, key: _Key) -> "LLMatcher | str":
        compiled = self._compile(key.what, key.source)
        with self._cache_lock:
            self._cache[key] = compiled
            if len(self._cache) > MAX_CACHED:
                self._cache.popitem(last=False)
            return compiled if isinstance(compiled, str) else compiled.deep_copy()

    def _compile(self, what: str, source: str) -> "LLMatcher | str":
        from llguidance import LLMatcher, LLTokenizer

        patterns = [source] if what == "regex" else _patterns(json.loads(source))
        if (count := sum(map("".join(patterns).count, "(?*{"))) > MAX_OPERATORS:
            return f"it has {count} groups and quantifiers; the limit is {MAX_OPERATORS}."
        if self._vocabulary is None:
            try:
                self._vocabulary = LLTokenizer(
                    self._tokenizer.backend.to_str(), n_vocab=self._vocab_size, eos_token=self._eos or None
                )
            except ValueError as error:
                raise InvalidRequest(f"This model's tokenizer cannot be constrained: {error}") from None
        try:
            if what == "regex":
                grammar = LLMatcher.grammar_from_regex(source)
            else:
                grammar = LLMatcher.grammar_from_json_schema(source, defaults=_COMPACT_JSON)
        except ValueError as error:
            return str(error)
        if problem := self._trial.problem(grammar):
            return problem
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        return matcher.get_error()[:500] or matcher


def _patterns(schema: Any) -> Iterator[str]:
    """The regular expressions in a schema, with those among llguidance's own options."""
    for key, value in schema.items() if isinstance(schema, dict) else enumerate(schema):
        if isinstance(value, str) and str(key).endswith(("pattern", "separator")):
            yield value
        elif isinstance(value, dict | list):
            yield from map(str, value) if key == "patternProperties" else ()
            yield from _patterns(value)


class _Trial:
    """The parent's end of `grammar_trial`. The child starts on demand, and exits when it is idle."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def problem(self, grammar: str) -> str | None:
        """The limit that compiling `grammar` passes, if any."""
        while True:
            if self._child is None:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", grammar_trial.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                )
                self._stop = weakref.finalize(self, _stop, self._child)
            child = self._child
            assert child.stdin and child.stdout
            with contextlib.suppress(OSError):  # It has exited, and its code says why.
                child.stdin.write(json.dumps(grammar).encode() + b"\n")
                child.stdin.flush()
            if child.stdout.readline():
                return None
            code, self._child = child.wait(), None
            self._stop()
            if code == grammar_trial.NOT_STARTED:
                raise KvActorsError(f"Cannot check the grammar: {sys.executable} fails to run llguidance.")
            if code != grammar_trial.IDLE:
                return _PROBLEMS.get(code, "it nests too deeply, through $ref or optional properties.")


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        child.kill()
