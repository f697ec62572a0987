"""Generated from `kvactors.options.Options` by scripts/keywords.py. Do not edit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Generic, Literal, TypedDict

from msgspec import UNSET, Struct, UnsetType
from typing_extensions import TypeForm, TypeVar

Value = TypeVar("Value", default=Any)
"""The type of `Reply.value`."""
Tool = Callable[..., object] | Mapping[str, Any]


class OptionKeywords(TypedDict, Generic[Value], total=False):
    """Options, whose defaults the model's generation config may change:

    max_tokens=512                The most tokens to write.
    temperature=0.0               0 is greedy.
    top_k=0                       Draw from this many of the likeliest tokens. 0 means all.
    top_p=1.0                     Draw from the likeliest tokens that make up this probability.
    min_p=0.0                     Drop tokens below this share of the likeliest one's probability.
    repetition_penalty=1.0        Penalises every token in the log. 1 means none.
    presence_penalty=0.0          Penalises each token that this reply has.
    frequency_penalty=0.0         Penalises a token for each time that this reply has it.
    logit_bias=None               Numbers to add to logits, by token id. -inf bans a token.
    seed=None                     Repeats a draw. By default each reply gets its own.
    seed_key=None                 Seeds derive from this in place of the conversation's name.
    stop=[]                       A string, or several. The reply ends before the first.
    stop_tokens=[]                Lists of ids. The reply ends with the first that it writes.
    ignore_eos=False              Go on past end tokens.
    logprobs=None                 Report log-probabilities, with this many alternatives.
    timeout=None                  Seconds, after which a reply ends with what it has.
    priority=0                    Higher goes first.
    workload_type="Default"       Or "Efficient", for work in the background.
    on_overflow="error"           Or "drop_oldest", which takes old turns out of a full context.
    json_schema=None              A schema or a type that the reply must fit. See `Reply.value`.
    regex=None                    A pattern that the reply must match.
    template_args=None            Variables for the chat template.
    encoder_tokens=None           The encoder's input, for an encoder and decoder pair.
    cache_salt=None               Caches are shared only among conversations with the same salt.
    tools=None                    Functions, or OpenAI's dicts, that the model may call.
    tool_choice="auto"            Or "none", "required", or the tool that must be called.
    prefill=None                  Text that the reply starts with.
    parallel_tool_calls=True      False allows a reply one call at most.
    """

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    seed_key: str | None
    stop: Sequence[str] | None
    stop_tokens: Sequence[Sequence[int]]
    ignore_eos: bool
    logprobs: int | None
    timeout: float | None
    priority: int
    workload_type: Literal["Default", "Efficient"]
    on_overflow: Literal["error", "drop_oldest"]
    json_schema: TypeForm[Value] | UnionType | Mapping[str, Any] | None
    regex: str | None
    template_args: Mapping[str, Any] | None
    encoder_tokens: Sequence[int] | None
    cache_salt: str | None
    tools: Iterable[Tool] | None
    tool_choice: str | Tool | None
    prefill: str | None
    parallel_tool_calls: bool


class OptionFields(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_tokens: int | UnsetType = UNSET
    temperature: float | UnsetType = UNSET
    top_k: int | UnsetType = UNSET
    top_p: float | UnsetType = UNSET
    min_p: float | UnsetType = UNSET
    repetition_penalty: float | UnsetType = UNSET
    presence_penalty: float | UnsetType = UNSET
    frequency_penalty: float | UnsetType = UNSET
    logit_bias: Any = UNSET
    seed: int | UnsetType | None = UNSET
    seed_key: str | UnsetType | None = UNSET
    stop: Any = UNSET
    stop_tokens: list[list[int]] | UnsetType = UNSET
    ignore_eos: bool | UnsetType = UNSET
    logprobs: int | UnsetType | None = UNSET
    timeout: float | UnsetType | None = UNSET
    priority: int | UnsetType = UNSET
    workload_type: Literal["Default", "Efficient"] | UnsetType = UNSET
    on_overflow: Literal["error", "drop_oldest"] | UnsetType = UNSET
    json_schema: Any = UNSET
    regex: str | UnsetType | None = UNSET
    template_args: dict[str, Any] | UnsetType | None = UNSET
    encoder_tokens: list[int] | UnsetType | None = UNSET
    cache_salt: str | UnsetType | None = UNSET
    tools: Any = UNSET
    tool_choice: Any = UNSET
    prefill: str | UnsetType | None = UNSET
    parallel_tool_calls: bool | UnsetType = UNSET
