"""Constrained replies, through llguidance."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.options import Options
from kvactors.parsers.offered_tools import offered_tools, tools_are_template_args
from kvactors.parsers.reply_format import CHANNELS, ReplyFormat
from kvactors.sampling import grammar_trial
from kvactors.sampling.call_grammar import call_grammar
from kvactors.sampling.constraint import Rules
from kvactors.sampling.one_of import ADVICE, with_tagged_unions
from kvactors.schemas.queries import Schema, without
from kvactors.schemas.values import STRUCT_KEY
from kvactors.tokenizer.tokenizer import Tokenizer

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


class Grammars:
    """Compiles schemas, patterns and tools for one vocabulary, and caches them. Safe from any thread.

    Compiling happens one grammar at a time and may take a second, so call it off the loop.
    """

    def __init__(self, form: ReplyFormat, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._form, self._tokenizer = form, form.tokenizer
        self._vocab_size, self._eos = vocab_size, sorted(eos_tokens)
        self._vocabulary: LLTokenizer | None = None
        self._trial = _Trial()
        self._cache: OrderedDict[_Key, LLMatcher | str] = OrderedDict()
        """A matcher at its start, or why there is none. The least recently used comes first."""
        self._cache_lock, self._compile_lock = threading.Lock(), threading.Lock()

    def rules(self, options: Options, form: ReplyFormat) -> Rules:
        """What `options` ask of a reply in `form`."""
        calls, reasoning, choice, salt = form.calls, form.reasoning, options.tool_choice, options.cache_salt
        opener = self._tokenizer.markers.get(calls.opener) if calls else None
        tools = offered_tools(options) if calls and choice != "none" else {}

        def call_matcher() -> "LLMatcher":
            chosen = {choice: tools[choice]} if choice in tools and options.forces_call else tools
            several = options.parallel_tool_calls and chosen is tools
            return self._matcher(_Key("tools", json.dumps([chosen, several]), salt))

        # The model may open a block by itself, except under a regex, whose result is the reply's `text`.
        # An opener that is spelled in several tokens could not be told from the start of an answer.
        may_reason = reasoning is CHANNELS or (
            reasoning is not None and reasoning.opener in self._tokenizer.markers and options.regex is None
        )
        if tools and options.forces_call:
            return Rules(calls=call_matcher(), may_reason=may_reason)
        if (pattern := options.regex) is not None:
            names_closer = reasoning is not None and reasoning.closer in pattern.replace("\\", "")
            return Rules(
                self._matcher(_Key("regex", pattern, salt)), may_reason=may_reason, whole=names_closer
            )
        if (schema := options.json_schema) is not None:
            answer = self._matcher(_Key("json_schema", json.dumps(without(schema, STRUCT_KEY)), salt))
            may_call = tools and not tools_are_template_args(options)
            return Rules(answer, call_matcher() if may_call else None, may_reason)
        if tools and calls and calls.separator is not None and not options.parallel_tool_calls and opener:
            with contextlib.suppress(InvalidRequest):  # Then the parser leaves further calls in the content.
                return Rules(calls=call_matcher(), trigger=opener)
        return Rules(forbidden=opener if choice == "none" else None)

    def _matcher(self, key: _Key) -> "LLMatcher":
        """At its start, and shared: copy it before use."""
        what, source, _ = key
        if len(source) > MAX_GRAMMAR_CHARS:
            raise InvalidRequest(
                f"The {what} has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARS}."
            )
        if (matcher := self._cached(key)) is None:
            with self._compile_lock:
                matcher = self._cached(key) or self._add(key)
        if isinstance(matcher, str):
            raise InvalidRequest(f"Unsupported {what}: {matcher}")
        return matcher

    def _cached(self, key: _Key) -> "LLMatcher | str | None":
        with self._cache_lock:
            if (found := self._cache.get(key)) is None:
                return None
            self._cache.move_to_end(key)
            return found

    def _add(self, key: _Key) -> "LLMatcher | str":
        compiled = self._compile(key.what, key.source)
        with self._cache_lock:
            self._cache[key] = compiled
            if len(self._cache) > MAX_CACHED:
                self._cache.popitem(last=False)
            return compiled

    def _compile(self, what: str, source: str) -> "LLMatcher | str":
        from llguidance import LLMatcher

        patterns = [source] if what == "regex" else _patterns(json.loads(source))
        if (count := sum(map("".join(patterns).count, "(?*{"))) > MAX_OPERATORS:
            return f"it has {count} groups and quantifiers; the limit is {MAX_OPERATORS}."
        self._vocabulary = self._vocabulary or _vocabulary(self._tokenizer, self._vocab_size, self._eos)
        try:
            if what == "regex":
                grammar = LLMatcher.grammar_from_regex(source)
            elif what == "json_schema":
                grammar = LLMatcher.grammar_from_json_schema(_for_llguidance(json.loads(source)))
            else:
                tools, several = json.loads(source)
                grammar = call_grammar(self._form, tools, several=several, to_json=_for_llguidance)
        except ValueError as error:
            return str(error)
        # The trial's vocabulary has only bytes, and would refuse a control token before it got any further.
        tried = re.sub(r"<\[[0-9]+\]>", "<[0]>", grammar) if what == "tools" else grammar
        if problem := self._trial.problem(tried):
            return problem
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if "coerce_one_of" in (problem := matcher.get_error()):
            return ADVICE
        if what == "tools":  # The rest of the message quotes a grammar that the caller never saw.
            problem = re.sub(r"^at [0-9()]+: ", "", problem.partition("\n")[0])
        return problem[:500] or matcher


def _for_llguidance(schema: Schema) -> str:
    own = schema.get("x-guidance", {})
    options = _COMPACT_JSON | own if isinstance(own, dict) else own
    return json.dumps(with_tagged_unions(schema, schema) | {"x-guidance": options})


def _vocabulary(tokenizer: Tokenizer, size: int, eos: list[int]) -> "LLTokenizer":
    """llguidance takes every added token of the shape <...> for special, so that no pattern could name it."""
    from llguidance import LLTokenizer, TokenizerWrapper

    # A tokenizer may have ids beyond the model's, as the small Gemma 3s have one for images.
    beyond = range(size, tokenizer.backend.get_vocab_size())
    size += len(beyond)
    try:
        native = LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=eos or None, slices=[])
    except ValueError as error:
        raise InvalidRequest(f"This model's tokenizer cannot be constrained: {error}") from None
    # A model's vocabulary is often padded with ids that have no token, and so no text.
    unused = (token for token in range(native.vocab_size) if tokenizer.backend.id_to_token(token) is None)
    special = tokenizer.control_ids | {*native.eos_tokens, *unused, *beyond}

    class Pieces:
        eos_token_id, bos_token_id, special_token_ids = native.eos_token, None, sorted(special)
        tokens = tuple(native.decode_bytes([token]) for token in range(native.vocab_size))

        def __call__(self, text: bytes) -> list[int]:
            ids = native.tokenize_bytes(text)
            return ids if special.isdisjoint(ids) else tokenizer.spell(text)

    return LLTokenizer(TokenizerWrapper(Pieces()), n_vocab=size, eos_token=eos or None)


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
