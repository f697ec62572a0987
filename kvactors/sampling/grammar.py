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
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from kvactors._base.notices import log_once
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.options import Options
from kvactors.parsers.call_forms import Tools
from kvactors.parsers.offered_tools import offered_tools, strict_tools, tools_are_template_args
from kvactors.parsers.reply_format import CHANNELS, ReplyFormat
from kvactors.sampling import grammar_trial
from kvactors.sampling.call_grammar import ANY_ARGUMENTS, call_grammar, compact_json
from kvactors.sampling.constraint import Rules
from kvactors.schemas.queries import without
from kvactors.schemas.simplify import ONE_OF_ADVICE, simplified
from kvactors.schemas.values import STRUCT_KEY
from kvactors.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARS = 100_000
MAX_OPERATORS = 2000
"""Groups and quantifiers, in all of a grammar's patterns. llguidance expands a pattern as the reply
reaches it, inside a step and beyond any trial, at a cost that is quadratic in the parts that may be empty."""
MAX_CACHED = 64
MAX_CULPRITS = 4
"""Tools whose schemas are found at fault one by one. Each may have taken a whole trial's time."""
_TOO_DEEP = "it nests too deeply, through $ref or optional properties."
_PROBLEMS = {
    grammar_trial.TOO_SLOW: f"compiling it takes more than {grammar_trial.MAX_SECONDS:g} s.",
    grammar_trial.TOO_LARGE: f"compiling it takes more than {grammar_trial.MAX_BYTES >> 20} MiB.",
}


class _Key(NamedTuple):
    what: str
    source: str
    salt: str | None
    """Without the salt, a quick answer would tell one tenant that another has used this schema."""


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
        """Returns what `options` ask of a reply in `form`."""
        calls, reasoning, choice, salt = form.calls, form.reasoning, options.tool_choice, options.cache_salt
        opener = self._tokenizer.markers.get(calls.opener) if calls else None
        tools = offered_tools(options) if calls and choice != "none" else {}
        strict = strict_tools(options)

        def call_matcher(*, only_strict: bool = False) -> "LLMatcher":
            chosen = {choice: tools[choice]} if choice in tools and options.forces_call else tools
            several = options.parallel_tool_calls and chosen is tools
            if only_strict:
                chosen = {name: each if name in strict else ANY_ARGUMENTS for name, each in chosen.items()}
            return self._matcher(_Key("tools", json.dumps([chosen, strict, several]), salt))

        # The model may open a block by itself, except under a regex, whose result is the reply's `text`.
        # An opener that is spelled in several tokens could not be told from the start of an answer.
        may_reason = reasoning is CHANNELS or bool(
            reasoning and self._tokenizer.marker_pattern.match(reasoning.opener) and options.regex is None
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
        trigger = None if calls is None or calls.bare else opener
        if tools and (strict or (trigger and not options.parallel_tool_calls)):
            watched = {name: tools[name] for name in strict}
            return Rules(calls=call_matcher(only_strict=True), lazy=True, trigger=trigger, watched=watched)
        return Rules(forbidden=opener if choice == "none" else None)

    def _matcher(self, key: _Key) -> "LLMatcher":
        """Returns a matcher at its start. It is shared, so copy it before use."""
        if key.what != "tools" and len(key.source) > MAX_GRAMMAR_CHARS:
            raise InvalidRequest(
                f"The {key.what} has {len(key.source)} characters; the limit is {MAX_GRAMMAR_CHARS}."
            )
        if (matcher := self._cached(key)) is None:
            with self._compile_lock:
                matcher = self._cached(key) or self._add(key)
        if isinstance(matcher, str):
            raise InvalidRequest(f"Unsupported {key.what}: {matcher}")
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

        if what == "tools":
            return self._compile_tools(*json.loads(source))
        if what == "regex":
            return self._attempt([source], lambda: LLMatcher.grammar_from_regex(source))
        schema = simplified(json.loads(source))
        return self._attempt(
            [*_patterns(schema)], lambda: LLMatcher.grammar_from_json_schema(compact_json(schema))
        )

    def _compile_tools(self, given: Tools, strict: list[str], several: bool) -> "LLMatcher | str":
        """A strict tool whose schema cannot be enforced is refused. Any other may then have any arguments."""
        tools = {name: simplified(schema, relax=name not in strict) for name, schema in given.items()}
        if not isinstance(compiled := self._attempt_calls(tools, several), str):
            return compiled
        culprits: list[str] = []
        for name in sorted(tools, key=lambda name: name not in strict):
            if len(culprits) < MAX_CULPRITS and isinstance(
                problem := self._attempt_calls({name: tools[name]}, False), str
            ):
                if name in strict:
                    return f"the schema of the strict tool {name!r} cannot be enforced: {problem}"
                log_once(f"The arguments of the tool {name!r} are not held to its schema: {problem:.200}")
                culprits.append(name)
        if not isinstance(
            compiled := self._attempt_calls(tools | dict.fromkeys(culprits, ANY_ARGUMENTS), several), str
        ):
            return compiled
        log_once(f"Only the arguments of strict tools are held to their schemas: {compiled:.200}")
        return self._attempt_calls(
            {n: s if n in strict else ANY_ARGUMENTS for n, s in tools.items()}, several
        )

    def _attempt_calls(self, tools: Tools, several: bool) -> "LLMatcher | str":
        if (size := len(json.dumps(tools))) > MAX_GRAMMAR_CHARS:
            return f"the schemas have {size} characters; the limit is {MAX_GRAMMAR_CHARS}."
        found = self._attempt([*_patterns(tools)], lambda: call_grammar(self._form, tools, several=several))
        # The rest of llguidance's message quotes a grammar that the caller never saw.
        return re.sub(r"^at [0-9()]+: ", "", found.partition("\n")[0]) if isinstance(found, str) else found

    def _attempt(self, patterns: list[str], write: Callable[[], str]) -> "LLMatcher | str":
        """Returns a matcher for the grammar that `write` gives, or the reason why there is none."""
        from llguidance import LLMatcher

        if (count := sum(map("".join(patterns).count, "(?*{"))) > MAX_OPERATORS:
            return f"it has {count} groups and quantifiers; the limit is {MAX_OPERATORS}."
        self._vocabulary = self._vocabulary or _vocabulary(self._tokenizer, self._vocab_size, self._eos)
        try:
            grammar = write()
        except ValueError as error:
            return str(error)
        except RecursionError:
            return _TOO_DEEP
        # The trial's vocabulary has only bytes, and would refuse a control token before it got any further.
        tried = re.sub(r"<\[[0-9]+\]>", "<[0]>", grammar) if grammar.startswith("start:") else grammar
        if problem := self._trial.problem(tried):
            return problem
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        return (
            ONE_OF_ADVICE if "coerce_one_of" in (problem := matcher.get_error()) else problem[:500] or matcher
        )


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
    """Yields the regular expressions in a schema, with those among llguidance's own options."""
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
        """Returns the limit that compiling `grammar` passes, if any."""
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
                return _PROBLEMS.get(code, _TOO_DEEP)


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        child.kill()
