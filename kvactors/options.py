"""Generation options. `Options` is their one definition, from which scripts/keywords.py writes the rest."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta

from kvactors._base.option_keywords import OptionFields
from kvactors._base.validation import MAX_INT, Takes, checked, converters, refuse_unknown
from kvactors.errors import InvalidRequest
from kvactors.schemas.tools import as_tool_choice, as_tools
from kvactors.schemas.values import as_schema


def _capped(limit: Any) -> Any:
    """Caps a limit such as 10**20, which means none, at the largest number that a snapshot can hold."""
    return min(limit, MAX_INT) if type(limit) is int else limit


def _as_stops(stop: Any) -> Any:
    return [] if stop is None else [stop] if isinstance(stop, str) else stop


def _with_int_keys(bias: Any) -> Any:
    """Turns token ids that are text, as JSON's keys must be, into numbers."""
    if not isinstance(bias, Mapping):
        return bias
    return {int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 19 else k: v for k, v in bias.items()}


Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-100, le=100)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
Bias = dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(le=1e9)]]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that steers a reply. `help(kvactors.OptionKeywords)` describes each field."""

    max_tokens: Annotated[int, Meta(ge=1), Takes(convert=_capped)] = 512
    """The most tokens to write."""
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    """0 is greedy."""
    top_k: Annotated[int, Meta(ge=0), Takes(convert=_capped)] = 0
    """Draw from this many of the likeliest tokens. 0 means all."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Draw from the likeliest tokens that make up this probability."""
    min_p: Fraction = 0.0
    """Drop tokens below this share of the likeliest one's probability."""
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    """Penalises every token in the log. 1 means none."""
    presence_penalty: Penalty = 0.0
    """Penalises each token that this reply has."""
    frequency_penalty: Penalty = 0.0
    """Penalises a token for each time that this reply has it."""
    logit_bias: Annotated[
        Bias | None, Takes("Mapping[int, float] | Mapping[str, float] | None", _with_int_keys)
    ] = None
    """Numbers to add to logits, by token id. -inf bans a token."""
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    """Repeats a draw. By default each reply gets its own."""
    seed_key: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """Seeds derive from this in place of the conversation's name."""
    stop: Annotated[list[StopString], Meta(max_length=64), Takes("Sequence[str] | None", _as_stops)] = []
    """A string, or several. The reply ends before the first."""
    stop_tokens: Annotated[list[Annotated[list[int], Meta(min_length=1)]], Meta(max_length=64)] = []
    """Lists of ids. The reply ends with the first that it writes."""
    ignore_eos: bool = False
    """Go on past end tokens."""
    logprobs: Annotated[int, Meta(ge=0, le=1024)] | None = None
    """Report log-probabilities, with this many alternatives."""
    timeout: Annotated[float, Meta(gt=0)] | None = None
    """Seconds, after which a reply ends with what it has."""
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    """Higher goes first."""
    workload_type: Literal["Default", "Efficient"] = "Default"
    """Or "Efficient", for work in the background."""
    on_overflow: Literal["error", "drop_oldest"] = "error"
    """Or "drop_oldest", which takes old turns out of a full context."""
    json_schema: Annotated[
        dict[str, Any] | None, Takes("TypeForm[Value] | UnionType | Mapping[str, Any] | None", as_schema)
    ] = None
    """A schema or a type that the reply must fit. See `Reply.value`."""
    regex: str | None = None
    """A pattern that the reply must match."""
    template_args: dict[str, Any] | None = None
    """Variables for the chat template."""
    encoder_tokens: list[int] | None = None
    """The encoder's input, for an encoder and decoder pair."""
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """Caches are shared only among conversations with the same salt."""
    tools: Annotated[list[dict[str, Any]] | None, Takes("Iterable[Tool] | None", as_tools)] = None
    """Functions, or OpenAI's dicts, that the model may call."""
    tool_choice: Annotated[str, Takes("str | Tool | None", as_tool_choice)] = "auto"
    """Or "none", "required", or the tool that must be called."""
    prefill: str | None = None
    """Text that the reply starts with."""
    parallel_tool_calls: bool = True
    """False allows a reply one call at most."""

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def constrained(self) -> bool:
        """Whether a grammar steers the reply."""
        calls = self.forces_call or any(
            not self.parallel_tool_calls or tool["function"].get("strict") for tool in self.tools or ()
        )
        return calls or self.json_schema is not None or self.regex is not None

    def merge(self, changes: Mapping[str, Any]) -> "Options":
        """Returns these options with `changes` applied, all or nothing."""
        if not changes:
            return self
        changes = converted(changes)
        if changes.get("json_schema") is not None and changes.get("regex") is not None:
            raise InvalidRequest("Give json_schema or regex, not both.")
        for given, other in (("json_schema", "regex"), ("regex", "json_schema")):
            if changes.get(given) is not None:
                changes[other] = None
        valid = checked(changes, Options, "option", prose=True)
        return msgspec.structs.replace(self, **{name: getattr(valid, name) for name in changes})

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any], vocab_size: int = 0) -> "Options":
        """Reads a model's own defaults as transformers does. A value that makes no sense is skipped."""
        names, options = {"max_new_tokens": "max_tokens", "repetition_penalty": "repetition_penalty"}, cls()
        if config.get("do_sample"):
            options = cls(temperature=1.0, top_k=50)
            names |= {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
        if isinstance(listed := config.get("suppress_tokens"), list):
            banned = [token for token in listed if type(token) is int and 0 <= token < vocab_size]
            options = options.merge({"logit_bias": dict.fromkeys(banned, float("-inf")) or None})
        for theirs, ours in names.items():
            if (value := config.get(theirs)) is not None:
                try:
                    options = options.merge(without_sentinels({ours: value}))
                except InvalidRequest as error:
                    logging.getLogger("kvactors").warning(
                        "%s in the model's generation config is ignored. %s", theirs, error
                    )
        return options


_CONVERTERS = converters(Options)


def converted(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options with their types and functions as plain data. `merge` checks their ranges."""
    refuse_unknown(given, Options.__struct_fields__, "option")
    return {name: _CONVERTERS[name](value) if name in _CONVERTERS else value for name, value in given.items()}


def without_sentinels(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translates other runtimes' special values: -1 for no limit or no seed, and `top_p=0` for greedy."""
    ours = dict(given)
    with contextlib.suppress(TypeError, ValueError):  # What is no number is refused later.
        if ours.get("seed") == -1:
            ours["seed"] = None
        if ours.get("max_tokens") == -1:
            ours["max_tokens"] = MAX_INT
        if ours.get("top_k", 0) < 0:
            ours["top_k"] = 0
        if ours.get("top_p") == 0:
            ours |= {"top_p": 1.0, "top_k": 1}
    return ours


class OptionPatch(OptionFields, frozen=True):
    """Some of the options, in a message."""

    def __post_init__(self) -> None:
        for name, convert in _CONVERTERS.items():
            if (value := getattr(self, name)) is not UNSET:
                msgspec.structs.force_setattr(self, name, convert(value))

    def changes(self) -> dict[str, Any]:
        return {
            name: value for name in Options.__struct_fields__ if (value := getattr(self, name)) is not UNSET
        }
