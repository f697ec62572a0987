"""Compiles what a reply's options ask for into llguidance's grammars, within limits of size and time."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvactors._base.notices import log_once
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.options import Options
from kvactors.parsers.call_forms import Tools
from kvactors.parsers.offered_tools import offered_tools
from kvactors.parsers.reply_format import CHANNELS, ReplyFormat
from kvactors.sampling import grammar_trial
from kvactors.sampling.call_grammar import ANY_ARGUMENTS, CallGrammar, compact_json
from kvactors.sampling.constraint import Rules
from kvactors.schemas.queries import without
from kvactors.schemas.simplify import ONE_OF_ADVICE, simplified
from kvactors.schemas.values import STRUCT_KEY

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


@dataclass
class _Cached:
    what: str
    source: str
    salt: str | None
    """Without the salt, a quick answer would tell one tenant that another has used this schema."""
    outcome: "LLMatcher | str | None" = None
    """Once it has been compiled: a matcher at its start, or why there is none."""


class Grammars:
    """Compiles schemas, patterns and tools for one vocabulary, and caches them. Safe from any thread.

    Compiling happens one grammar at a time and may take a second, so call it off the loop.
    """

    def __init__(self, form: ReplyFormat, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._form, self._vocab_size, self._eos = form, vocab_size, sorted(eos_tokens)
        self._trial, self._compiling = _Trial(), threading.Lock()
        self._cache = functools.lru_cache(MAX_CACHED)(_Cached)

    def rules(self, options: Options, form: ReplyFormat) -> Rules:
        """Returns what `options` ask of a reply in `form`. Tools in `template_args` get no grammar."""
        calls, reasoning, choice, salt = form.calls, form.reasoning, options.tool_choice, options.cache_salt
        opener = form.tokenizer.markers.get(calls.opener) if calls else None
        tools = offered_tools(options) if options.tools and calls and choice != "none" else {}
        strict = [tool["function"]["name"] for tool in options.tools or () if tool["function"].get("strict")]

        def call_matcher(allowed: Tools, several: bool = options.parallel_tool_calls) -> "LLMatcher":
            return self._matcher("tools", json.dumps([allowed, strict, several]), salt)

        # The model may open a block by itself, except under a regex, whose result is the reply's `text`.
        # An opener that is spelled in several tokens could not be told from the start of an answer.
        may_reason = reasoning is CHANNELS or bool(
            reasoning and form.tokenizer.marker_pattern.match(reasoning.opener) and options.regex is None
        )
        if tools and options.forces_call:
            forced = call_matcher({choice: tools[choice]}, False) if choice in tools else call_matcher(tools)
            return Rules(calls=forced, may_reason=may_reason)
        if (pattern := options.regex) is not None:
            names_closer = reasoning is not None and reasoning.closer in pattern.replace("\\", "")
            return Rules(self._matcher("regex", pattern, salt), may_reason=may_reason, whole=names_closer)
        if (schema := options.json_schema) is not None:
            answer = self._matcher("json_schema", json.dumps(without(schema, STRUCT_KEY)), salt)
            return Rules(answer, call_matcher(tools) if tools else None, may_reason)
        trigger = None if calls is None or calls.bare else opener
        if tools and (strict or (trigger and not options.parallel_tool_calls)):
            watched = {name: tools[name] for name in strict}
            any_call = call_matcher(dict.fromkeys(tools, ANY_ARGUMENTS) | watched)
            return Rules(calls=any_call, lazy=True, trigger=trigger, watched=watched)
        return Rules(forbidden=opener if choice == "none" else None)

    def _matcher(self, what: str, source: str, salt: str | None) -> "LLMatcher":
        """Returns a matcher at its start. It is shared, so copy it before use."""
        if what != "tools" and len(source) > MAX_GRAMMAR_CHARS:
            raise InvalidRequest(
                f"The {what} has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARS}."
            )
        if (cached := self._cache(what, source, salt)).outcome is None:
            with self._compiling:
                try:  # Another thread may have compiled it meanwhile.
                    cached.outcome = cached.outcome or self._compile(what, source)
                except ValueError as problem:
                    cached.outcome = str(problem)
        if isinstance(cached.outcome, str):
            raise InvalidRequest(f"Unsupported {what}: {cached.outcome}")
        return cached.outcome

    def _compile(self, what: str, source: str) -> "LLMatcher":
        """This and the other `_compile` methods raise ValueError for what cannot be enforced."""
        from llguidance import LLMatcher

        if what == "tools":
            return self._compile_tools(*json.loads(source))
        if what == "regex":
            return self._compile_grammar(LLMatcher.grammar_from_regex(source), [source])
        schema = simplified(json.loads(source))
        return self._compile_grammar(
            LLMatcher.grammar_from_json_schema(compact_json(schema)), _patterns(schema)
        )

    def _compile_tools(self, given: Tools, strict: list[str], several: bool) -> "LLMatcher":
        """A strict tool whose schema cannot be enforced is refused. Any other may then have any arguments."""
        tools = {name: simplified(schema, relax=name not in strict) for name, schema in given.items()}
        with contextlib.suppress(ValueError):
            return self._compile_calls(tools, several)
        culprits = 0
        for name in sorted(tools, key=lambda name: name not in strict):
            try:
                self._compile_calls({name: tools[name]}, False)
            except ValueError as problem:
                if name in strict:
                    cause = f"the schema of the strict tool {name!r} cannot be enforced: {problem}"
                    raise ValueError(cause) from None
                log_once(f"The arguments of the tool {name!r} are not held to its schema: {problem!s:.200}")
                tools[name] = ANY_ARGUMENTS
                if (culprits := culprits + 1) == MAX_CULPRITS:
                    break
        try:
            return self._compile_calls(tools, several)
        except ValueError as problem:
            log_once(f"Only the arguments of strict tools are held to their schemas: {problem!s:.200}")
        return self._compile_calls(tools | dict.fromkeys(tools.keys() - strict, ANY_ARGUMENTS), several)

    def _compile_calls(self, tools: Tools, several: bool) -> "LLMatcher":
        if (size := len(json.dumps(tools))) > MAX_GRAMMAR_CHARS:
            raise ValueError(f"the schemas have {size} characters; the limit is {MAX_GRAMMAR_CHARS}.")
        try:
            return self._compile_grammar(CallGrammar(self._form).write(tools, several), _patterns(tools))
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except ValueError as error:  # The rest of llguidance's message quotes our own grammar.
            raise ValueError(re.sub(r"^at [0-9()]+: ", "", str(error).partition("\n")[0])) from None

    def _compile_grammar(self, grammar: str, patterns: Iterable[str]) -> "LLMatcher":
        """`patterns` are the regular expressions in `grammar` that came from the caller."""
        from llguidance import LLMatcher

        if (count := sum(map("".join(patterns).count, "(?*{"))) > MAX_OPERATORS:
            raise ValueError(f"it has {count} groups and quantifiers; the limit is {MAX_OPERATORS}.")
        # The trial's vocabulary has only bytes, and would refuse a control token before it got any further.
        tried = re.sub(r"<\[[0-9]+\]>", "<[0]>", grammar) if grammar.startswith("start:") else grammar
        if problem := self._trial.problem(tried):
            raise ValueError(problem)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if problem := matcher.get_error():
            raise ValueError(ONE_OF_ADVICE if "coerce_one_of" in problem else problem[:500])
        return matcher

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        """llguidance takes every added token of the shape <...> for special, so no pattern could name it."""
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer, backend, eos = self._form.tokenizer, self._form.tokenizer.backend, self._eos or None
        # A tokenizer may have ids beyond the model's, as the small Gemma 3s have one for images.
        size = max(self._vocab_size, backend.get_vocab_size())
        try:
            native = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=eos, slices=[])
        except ValueError as error:
            raise ValueError(f"this model's tokenizer cannot be constrained: {error}") from None
        # A model's vocabulary is often padded with ids that have no token, and so no text.
        unused = (token for token in range(native.vocab_size) if backend.id_to_token(token) is None)
        special = tokenizer.control_ids | {*native.eos_tokens, *unused, *range(self._vocab_size, size)}

        class Pieces:
            eos_token_id, bos_token_id, special_token_ids = native.eos_token, None, sorted(special)
            tokens = tuple(native.decode_bytes([token]) for token in range(native.vocab_size))

            def __call__(self, text: bytes) -> list[int]:
                ids = native.tokenize_bytes(text)
                return ids if special.isdisjoint(ids) else tokenizer.spell(text)

        return LLTokenizer(TokenizerWrapper(Pieces()), n_vocab=size, eos_token=eos)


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
